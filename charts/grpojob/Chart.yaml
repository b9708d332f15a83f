apiVersion: v2
name: grpojob
description: Runs GRPOJobs, which train language models with GRPO
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0" # CEL rules in CRDs
