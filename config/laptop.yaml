# A small model on the CPU, leaving most of the machine free: tokamak serve --config config/laptop.yaml

model: HuggingFaceTB/SmolLM2-135M-Instruct
device: cpu
threads: 2
max-model-len: 4096
max-num-seqs: 8
num-gpu-blocks-override: 256
