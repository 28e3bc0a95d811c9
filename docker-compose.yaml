# Airflow with this provider and its examples, to try them out. See docs/tutorial.md.
#   docker compose up                    Airflow and Postgres
#   docker compose --profile hadoop up   and a Hadoop cluster of one node, as the connection "hadoop"
name: airflow-tfsub

services:
  password:
    image: postgres:17
    entrypoint:
      - sh
      - -c
      - test -s /run/tfsub/password || od -An -N24 -tx1 /dev/urandom | tr -d ' \n' > /run/tfsub/password
    volumes: ["password:/run/tfsub"]

  postgres:
    image: postgres:17
    depends_on:
      password: {condition: service_completed_successfully}
    environment:
      POSTGRES_USER: airflow
      POSTGRES_PASSWORD_FILE: /run/tfsub/password
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, airflow]
      interval: 2s
      retries: 60
    volumes: ["password:/run/tfsub:ro", "database:/var/lib/postgresql/data"]

  # All of Airflow is in one container, since local jobs are processes that its workers and its triggerer share.
  # It makes up its keys and the admin's password at its first start.
  airflow:
    build: {context: ., dockerfile: compose/airflow.Dockerfile}
    command: [airflow, standalone]
    depends_on:
      postgres: {condition: service_healthy}
    environment:
      AIRFLOW_HOME: /opt/airflow
      AIRFLOW__CORE__DAGS_FOLDER: /opt/examples
      AIRFLOW__CORE__LOAD_EXAMPLES: "false"
      AIRFLOW__CORE__PARALLELISM: "6"
      AIRFLOW__CORE__TEST_CONNECTION: Enabled
      AIRFLOW__DATABASE__SQL_ALCHEMY_CONN_CMD: >-
        sh -c 'printf postgresql+psycopg2://airflow:%s@postgres/airflow $$(cat /run/tfsub/password)'
      AIRFLOW_CONN_HADOOP: >-
        {"conn_type": "tfsub_yarn", "host": "http://hadoop:8088", "login": "airflow",
        "extra": {"webhdfs": "http://hadoop:9870", "python": "/opt/tensorflow/bin/python"}}
    healthcheck:
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:8080/api/v2/monitor/health"]
      interval: 5s
      retries: 60
    ports: ["127.0.0.1:8080:8080"]
    volumes: ["password:/run/tfsub:ro", "airflow:/opt/airflow", "./dags:/opt/examples:ro"]

  hadoop:
    profiles: [hadoop]
    build: {context: ., dockerfile: compose/hadoop.Dockerfile}
    command: [bash, /opt/cluster/start.sh]
    hostname: hadoop
    environment:
      HADOOP_CONF_DIR: /opt/cluster
      HADOOP_HEAPSIZE_MAX: 512m
      # Or each job would copy all of Hadoop's jars to HDFS. The node has them: see yarn.service.classpath.
      YARN_RESOURCEMANAGER_OPTS: -Dservice.libdir=
    healthcheck:
      test: [CMD, curl, --fail, --silent, "http://hadoop:8088/app/v1/services/version?user.name=airflow"]
      interval: 5s
      retries: 60
    ports: ["127.0.0.1:8088:8088", "127.0.0.1:9870:9870"]
    volumes: ["hadoop:/data", "./compose/hadoop:/opt/cluster:ro"]

volumes:
  password:
  database:
  airflow:
  hadoop:
