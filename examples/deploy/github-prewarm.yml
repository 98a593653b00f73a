# Builds a bundle with no GPU, for the Dockerfile beside this file. kernelcache is checked out in vendor/kernelcache.
name: kernels
on: push
jobs:
  prewarm:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          submodules: true
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install "./vendor/kernelcache[nvrtc13]"
      - run: kernelcache prewarm --target sm_80,sm_90 -o kernels.kcb -- python train.py --steps 1 --batch 4 --hidden 8
      - run: kernelcache verify --bundle kernels.kcb
      - uses: actions/upload-artifact@v4
        with:
          name: kernels
          path: kernels.kcb
