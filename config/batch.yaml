# Offline work on one GPU, where only throughput counts: large steps, and no limit on inter-token latency.

model: Qwen/Qwen3-8B
device: cuda
max-num-seqs: 512
max-stream-gap-ms: 0
gpu-memory-utilization: 0.95
disable-log-requests: true
