# Trains a 135M model on two-digit addition, in a few minutes on a CPU.
#   On one machine:  grpojob run examples/arithmetic/job.yaml
#   On a cluster:    kubectl create configmap arithmetic --from-file examples/arithmetic
#                    kubectl apply -f examples/arithmetic/job.yaml
apiVersion: grpojob.dev/v1alpha1
kind: GRPOJob
metadata:
  name: arithmetic
spec:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
  data:
    train: {path: train.jsonl}
    eval: {path: test.jsonl}
  rollout:
    groupSize: 8
    sampling: {maxNewTokens: 16}
  judgers:
    - name: sum
      handler: {python: "rewards.py:last_number"}
  trainer:
    steps: 20
    promptsPerStep: 4
    learningRate: 1.0e-5
  evaluation: {everySteps: 10}
  files: {configMap: arithmetic}
  storage: {size: 10Gi}
