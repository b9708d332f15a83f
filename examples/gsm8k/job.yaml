# GSM8K (Cobbe et al. 2021) on three GPUs: two generate with vLLM and one, of 80 GB, trains.
# Qwen2.5-1.5B-Instruct is ungated and Apache-2.0, fits one GPU without LoRA, and solves some of GSM8K
# but not all of it, which gives groups the mix of correct and incorrect completions that nonzero advantages need.
apiVersion: grpojob.dev/v1alpha1
kind: GRPOJob
metadata:
  name: gsm8k
spec:
  model:
    name: Qwen/Qwen2.5-1.5B-Instruct
  data:
    train: {path: openai/gsm8k, name: main, split: train}
    eval: {path: openai/gsm8k, name: main, split: test}
    promptField: question
    systemPrompt: "Solve the problem step by step. End with #### and the number."
    maxPromptTokens: 512
  rollout:
    replicas: 2
    resources:
      requests: {cpu: 4, memory: 16Gi}
      limits: {nvidia.com/gpu: 1}
    groupSize: 8
    sampling: {maxNewTokens: 512}
  judgers:
    - name: gsm8k
      type: router
      replicas: 2
      handler: {builtin: gsm8k}
      options: {formatScore: 0.1}
      resources:
        requests: {cpu: 500m, memory: 1Gi}
  trainer:
    steps: 200
    promptsPerStep: 32
    learningRate: 1.0e-6
    microBatchTokens: 4096
    resources:
      requests: {cpu: 4, memory: 32Gi}
      limits: {nvidia.com/gpu: 1}
  head:
    resources:
      requests: {cpu: 1, memory: 4Gi}
  evaluation: {everySteps: 50}
  checkpoint: {everySteps: 20, keep: 2}
