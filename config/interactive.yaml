# Chats and agents on one GPU, open to the network. Streams stay smooth while long prompts are prefilled, and an
# overloaded replica rejects requests early, so that a gateway can try another.

model: Qwen/Qwen3-8B
device: cuda
host: 0.0.0.0
api-key-file: /etc/tokamak/keys
max-model-len: 32K
max-stream-gap-ms: 30
max-num-queued-reqs: 1024
log-format: json
