# An image with the bundle of github-prewarm.yml. Its build fails if the full-size model needs a kernel that is missing.
FROM python:3.12-slim
WORKDIR /app
COPY vendor/kernelcache vendor/kernelcache
RUN pip install "./vendor/kernelcache[cuda13]"
COPY train.py kernels.kcb ./
ENV KERNELCACHE_BUNDLES=/app/kernels.kcb
ENV KERNELCACHE_TOOLCHAIN=any
ENV KERNELCACHE_STRICT=1
RUN python train.py --batch 1024 --hidden 4096 --compile-only sm_90
CMD ["python", "train.py", "--batch", "1024", "--hidden", "4096", "--gpu"]
