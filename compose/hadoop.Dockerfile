FROM apache/hadoop:3.4.3
USER root
RUN apt-get update \
    && apt-get install --yes --no-install-recommends curl python3-venv \
    && rm -rf /var/lib/apt/lists/*
RUN python3 -m venv /opt/tensorflow \
    && /opt/tensorflow/bin/pip install --no-cache-dir "tensorflow==2.21.*" scikit-learn tensorboard
USER hadoop
