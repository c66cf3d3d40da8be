# Overrides compose.yaml on a machine with no GPU.
services:
  tokamak:
    build:
      args: {CUDA: "0"}
    deploy: !reset null
