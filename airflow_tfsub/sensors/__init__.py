"""Thin adapters from Airflow sensors to the layers below."""
