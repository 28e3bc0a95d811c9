"""This provider's pages in Airflow's UI."""
