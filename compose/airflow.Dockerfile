FROM apache/airflow:slim-3.3.2-python3.11
COPY --chown=airflow:0 pyproject.toml constraints.txt README.md LICENSE /tmp/source/
COPY --chown=airflow:0 airflow_tfsub /tmp/source/airflow_tfsub
COPY --chown=airflow:0 dags /tmp/source/dags
RUN pip install --no-cache-dir --constraint /tmp/source/constraints.txt "/tmp/source[tensorflow]" psycopg2-binary asyncpg
