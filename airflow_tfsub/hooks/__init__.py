"""From an Airflow connection to a backend and a workspace."""
