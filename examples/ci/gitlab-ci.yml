# Copy to .gitlab-ci.yml, and set the CI/CD variable IBPY to what pip should install:
# git+https://... or a wheel. Never run on GitLab.
rdma:
  image: debian:12
  timeout: 30 minutes
  variables:
    DEBIAN_FRONTEND: noninteractive
    IBPY_CACHE: $CI_PROJECT_DIR/.ibpy-cache
  cache:
    key: ibpy-vm-debian-12
    paths: [.ibpy-cache]
  artifacts:
    when: on_failure
    paths: [rdma-captures]
  script:
    - apt-get update
    - >
      apt-get install --yes --no-install-recommends ca-certificates git gcc libc6-dev make
      python3-dev python3-venv libibverbs-dev libibumad-dev librdmacm-dev
      qemu-system-x86 busybox-static iproute2 kmod xz-utils
    - python3 -m venv .venv
    - .venv/bin/pip install pytest "${IBPY:?set the CI/CD variable IBPY}"
    # Only a runner that passes its own devices or network into the job can use the host's kernel.
    - if .venv/bin/ibpy lab run --on host -- true; then on=host; else on="vm --rerun"; fi
    - .venv/bin/ibpy lab run --on $on -- .venv/bin/pytest --rdma-required
