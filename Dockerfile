# fp8kit on AMD's PyTorch image. This file has never been built; docs/amd.md says how to run it.
# Any tag with PyTorch 2.11 and Triton 3.6 or later will do, and the last step checks that.
ARG BASE=rocm/pytorch:latest
FROM ${BASE}

WORKDIR /opt/fp8kit
COPY pyproject.toml README.md LICENSE ./
COPY src src
# The image's own PyTorch and Triton stay, since fp8kit asks for no version of either.
RUN python3 -m pip install --no-cache-dir ".[transformers,diffusers,plot]" \
    && python3 -c "from fp8kit.backends import check_triton; check_triton()"

CMD ["fp8kit", "check", "--speed"]
