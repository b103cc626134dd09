apiVersion: v2
name: inferbus
description: An inference server for Triton model repositories, with a shared queue between gateways and workers
type: application
version: 0.2.0
appVersion: "0.2.0"
kubeVersion: ">=1.25.0-0"
