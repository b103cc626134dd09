global:
  scrape_interval: 5s

rule_files: [alerts.yml]

scrape_configs:
  # A gateway's page has the workers' figures too.
  - job_name: inferbus
    static_configs:
      - targets: ["gateway:8002"]
