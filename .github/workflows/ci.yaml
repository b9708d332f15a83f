# `make e2e` needs root and cgroup v1, which GitHub's runners lack; `.ci/run` adds it on a machine that has them.
name: CI
on: {push: {branches: [main]}, pull_request: {}}
permissions: {contents: read}
jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      matrix: {python: ["3.14", "3.12"]} # .python-version's, and the worker image's
    env: {PYTHON: "${{ matrix.python }}"} # uv downloads it
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with: {python-version: "3.15"}
      - run: make lint
      - run: make test
