# Trains a 135M model to multiply with a calculator and submit the result, on a CPU.
#   grpojob run examples/calculator/job.yaml
apiVersion: grpojob.dev/v1alpha1
kind: GRPOJob
metadata:
  name: calculator
spec:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
  data:
    train: {path: train.jsonl}
    eval: {path: test.jsonl}
  rollout:
    groupSize: 8
    sampling:
      maxNewTokens: 64
      repetitionPenalty: 1.0  # neutral, as this agent must copy numbers and tags
    maxContextTokens: 1024
    enforceMonotonicity: true  # only append tokens, so an episode is one sequence
    agent:
      tools: [{python: "tools.py:calculator"}]
      doneTools: [submit]
      maxSteps: 3
      continueIfNotToolCall: false  # a turn with no call ends the episode, as text_only
  judgers:
    - name: product
      handler: {builtin: exact}
  trainer:
    steps: 8
    promptsPerStep: 2
    learningRate: 1.0e-5
  files: {configMap: calculator}
  storage: {size: 10Gi}
