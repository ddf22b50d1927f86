# For .github/workflows/ of a project whose pull requests must not slow training down.
# It expects a runner with a GPU and with trainspeed installed.
name: Speed gate

on: pull_request

permissions:
  contents: read

jobs:
  speed:
    runs-on: [self-hosted, gpu]
    steps:
      - uses: actions/checkout@v4
        with:
          ref: ${{ github.event.pull_request.base.sha }}
          path: old
      - uses: actions/checkout@v4
        with:
          path: new
      - name: Install both versions
        run: |
          for side in old new; do
            python3 -m venv "$side-env"
            "$side-env/bin/pip" install torch torchvision "./$side"
          done
      - name: Compare
        run: |
          status=0
          trainspeed ab -m ResNet50 -b 64,16 --no-save --format markdown \
            --baseline python=old-env/bin/python --candidate python=new-env/bin/python \
            >> "$GITHUB_STEP_SUMMARY" || status=$?
          if [ "$status" = 3 ]; then
            echo "::warning::The speed gate was inconclusive; raise --max-time or quieten the runner."
          else
            exit "$status"
          fi
