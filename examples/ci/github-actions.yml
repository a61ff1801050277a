# Copy to .github/workflows/rdma.yml, and set the repository variable IBPY to what pip should
# install: git+https://... or a wheel. Checked with actionlint, but never run on GitHub.
name: RDMA tests
on: [push, pull_request]
permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4

      - name: Install ibpy and pytest
        env:
          IBPY: ${{ vars.IBPY }}
        run: |
          sudo apt-get update
          sudo apt-get install --yes gcc python3-dev python3-venv \
            libibverbs-dev libibumad-dev librdmacm-dev iproute2
          python3 -m venv .venv
          .venv/bin/pip install pytest "${IBPY:?set the repository variable IBPY}"

      - name: Look for rxe or siw in the runner's kernel
        id: fabric
        run: |
          sudo apt-get install --yes "linux-modules-extra-$(uname -r)" || true
          if sudo .venv/bin/ibpy lab run --on host -- true; then on=host; else on=vm; fi
          echo "on=$on" >> "$GITHUB_OUTPUT"

      - name: Test on the runner's kernel
        if: steps.fabric.outputs.on == 'host'
        run: sudo .venv/bin/ibpy lab run --on host -- .venv/bin/pytest --rdma-required

      - name: Keep the guest's kernel between runs
        if: steps.fabric.outputs.on == 'vm'
        uses: actions/cache@v4
        with:
          path: ~/.cache/ibpy
          key: ibpy-vm-ubuntu-24.04

      - name: Test in a guest
        if: steps.fabric.outputs.on == 'vm'
        run: |
          sudo apt-get install --yes --no-install-recommends \
            qemu-system-x86 busybox-static iproute2 kmod zstd
          sudo chmod a+rw /dev/kvm || true
          .venv/bin/ibpy lab run --on vm --rerun -- .venv/bin/pytest --rdma-required

      - name: Keep the packets of failed tests
        if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: rdma-captures
          path: rdma-captures
