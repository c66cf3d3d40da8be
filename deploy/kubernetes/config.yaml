# The options of every replica. A change rolls them over at the next `kubectl apply -k`.
model: Qwen/Qwen3-8B
device: cuda
max-model-len: 32K
max-num-queued-reqs: 1024
shutdown-timeout: 120
log-format: json
