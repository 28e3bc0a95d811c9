site_name: airflow-tfsub
site_description: An Apache Airflow provider that takes an unmodified TensorFlow script from data to a served model
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Overview: index.md
  - Tutorial: tutorial.md
  - Guides:
      - guides/retrain-nightly.md
      - guides/tune.md
      - guides/evaluate.md
      - guides/release-safely.md
      - guides/score-in-bulk.md
      - guides/feed-from-spark.md
      - guides/operate.md
  - Connections:
      - kubernetes.md
      - yarn.md
      - local.md
      - storage.md
      - mlflow.md
  - Reference:
      - Arguments, errors and commands: reference.md
      - jobs.md
      - training.md
      - evaluation.md
      - serving.md
      - server.md
      - spark.md
      - airflow.md
      - troubleshooting.md
  - Background:
      - guarantees.md
      - tested.md
      - benchmarks.md
      - architecture.md
