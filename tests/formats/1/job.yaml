code: data
command: [cat, rows, "%log_dir%"]
resources: memory=1G,vcores=0.5
chief: true
workers: {replicas: 2, resources: {memory: 2G, gpu: 1}, env: {LEVEL: 010}}
requirements: [pandas==2.3.*]
max_restarts: 2
timeout: 3600
