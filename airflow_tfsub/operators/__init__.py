"""Thin adapters from Airflow tasks to the layers below."""
