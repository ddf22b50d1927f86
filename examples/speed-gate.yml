# For .github/workflows/ of a project whose pull requests must not slow training down.
# It expects a runner of version 2.327.1 or later, with a GPU, trainspeed and your project's dependencies.
# MODEL is a model file in your repository that builds your model from your own modules: see docs/gate.md.
name: Speed gate

on:
  pull_request:
    types: [opened, synchronize, reopened, labeled, unlabeled]

permissions:
  contents: read

jobs:
  speed:
    runs-on: [self-hosted, gpu]
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0
      - name: Compare with the base branch
        env:
          MODEL: benchmarks/speed_model.py
          BATCH: 64
          SECONDS_PER_CASE: 300
          BASE: ${{ github.event.pull_request.base.sha }}
          # Give a pull request this label when it is meant to change what the model computes.
          WAIVER: ${{ contains(github.event.pull_request.labels.*.name, 'changes-the-maths') && '--no-loss-check' || '' }}
        # Status 3 is inconclusive, and fails too: an unmeasured change is not a pass.
        run: |
          trainspeed ab -m "$MODEL" -b "$BATCH" --baseline "rev=$BASE" $WAIVER \
            --max-time "$SECONDS_PER_CASE" --no-save --format markdown >> "$GITHUB_STEP_SUMMARY"
