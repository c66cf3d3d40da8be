# tokamak on :8000, Prometheus on :9090 and Grafana on :3000, all reachable from this machine only.
#   MODEL=Qwen/Qwen3-8B docker compose -f deploy/docker/compose.yaml up
# With no GPU, add: -f deploy/docker/compose.cpu.yaml
name: tokamak

services:
  tokamak:
    image: tokamak
    build:
      context: ../..
      dockerfile: deploy/docker/Dockerfile
    command: [serve, "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"]
    environment: [HF_TOKEN, TOKAMAK_API_KEY]
    ports: ["127.0.0.1:8000:8000"]
    volumes: [models:/models]
    shm_size: 1gb # NCCL needs 33 MiB for each rank, and the default is 64 MiB
    read_only: true
    cap_drop: [ALL]
    security_opt: [no-new-privileges]
    stop_grace_period: 45s # longer than --shutdown-timeout
    restart: unless-stopped
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: [../prometheus:/etc/prometheus:ro, metrics:/prometheus]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/tokamak.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ../grafana/dashboard.json:/etc/grafana/dashboards/tokamak.json:ro
      - ../grafana/datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ../grafana/provider.yaml:/etc/grafana/provisioning/dashboards/tokamak.yaml:ro
    restart: unless-stopped

volumes:
  models:
  metrics:
