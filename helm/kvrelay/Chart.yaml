apiVersion: v2
name: kvrelay
description: An LLM server with prefill and decode on separate workers
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
