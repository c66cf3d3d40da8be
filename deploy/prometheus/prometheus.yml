global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: tokamak # the alert TokamakDown looks for this word in the job's name
    static_configs:
      - targets: ["tokamak:8000"] # its name under Compose; beside the systemd service, 127.0.0.1:8000
