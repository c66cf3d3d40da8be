# The systemd service's configuration. Keys are the flags of `tokamak serve --help`, without their dashes.
# Secrets (TOKAMAK_API_KEY, HF_TOKEN) belong in the file `environment` beside this one, readable only by root.
# After a change: systemctl restart tokamak

model: HuggingFaceTB/SmolLM2-135M-Instruct
host: 127.0.0.1
port: 8000
