"""The TensorFlow tab and the Models page in Airflow's UI."""
