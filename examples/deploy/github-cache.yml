# Carries a bundle from run to run in GitHub's cache, which never overwrites a key: so each run has a new one.
on: push
jobs:
  train:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - run: pip install -r requirements.txt
      - uses: actions/cache@v4
        with:
          path: kernels.kcb
          key: kernels-${{ runner.arch }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: kernels-${{ runner.arch }}-
      - run: |
          if [ -f kernels.kcb ]; then export KERNELCACHE_BUNDLES="$PWD/kernels.kcb"; fi
          kernelcache run --record kernels.kcb -- python train.py
