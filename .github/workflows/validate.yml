name: Validate results

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  validate:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      # validate needs no torch.
      - run: grep -E '^(sqlite-utils|rich)' requirements.txt | xargs -d '\n' pip install
      - run: python TrainingBenchmark.py validate
