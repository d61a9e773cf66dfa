self-hosted-runner:
  labels: [b200, h100]
