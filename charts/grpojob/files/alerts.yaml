groups:
  - name: grpojob
    rules:
      - alert: GRPOJobStalled
        expr: |-
          max by (namespace, grpojob) (grpojob_idle_seconds) > 1800
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.grpojob }} has not finished a group of episodes or a phase for 30 minutes."
          runbook_url: docs/runbook.md#grpojobstalled
      - alert: GRPOJobTimeoutsRising
        expr: |-
          sum by (namespace, grpojob, component) (rate(grpojob_timeouts_total[30m]))
          / on (namespace, grpojob) group_left sum by (namespace, grpojob) (rate(grpojob_episodes_total[30m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.grpojob }} has a {{ $labels.component }} timeout rate above 5% of its episodes."
          runbook_url: docs/runbook.md#grpojobtimeoutsrising
      - alert: GRPOJobRepetitionRising
        expr: |-
          sum by (namespace, grpojob) (rate(grpojob_episodes_total{split="train", stop_reason="repetition"}[30m]))
          / sum by (namespace, grpojob) (rate(grpojob_episodes_total{split="train"}[30m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.grpojob }} stops over 5% of its training episodes for repetition."
          runbook_url: docs/runbook.md#grpojobrepetitionrising
      - alert: GRPOJobTruncationRising
        expr: |-
          sum by (namespace, grpojob) (rate(grpojob_episodes_total{split="train", stop_reason=~"length|context_length"}[30m]))
          / sum by (namespace, grpojob) (rate(grpojob_episodes_total{split="train"}[30m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.grpojob }} truncates over 25% of its training episodes at a length limit."
          runbook_url: docs/runbook.md#grpojobtruncationrising
      - alert: GRPOJobJudgerFailing
        expr: |-
          sum by (namespace, grpojob, judger) (rate(grpojob_judgements_total{outcome=~"error|timeout"}[30m]))
          / sum by (namespace, grpojob, judger) (rate(grpojob_judgements_total[30m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.grpojob }} has errors or timeouts in over 5% of its calls to the judger {{ $labels.judger }}."
          runbook_url: docs/runbook.md#grpojobjudgerfailing
      - alert: GRPOJobNoLearningSignal
        expr: |-
          max by (namespace, grpojob) (grpojob_no_signal_ratio) > 0.9
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.grpojob }} has zero advantage in over 90% of its groups."
          runbook_url: docs/runbook.md#grpojobnolearningsignal
      - alert: GRPOJobRewardCollapsed
        expr: |-
          max by (namespace, grpojob) (grpojob_reward_mean{split="train"})
          < 0.5 * (max by (namespace, grpojob) (max_over_time(avg_over_time(grpojob_reward_mean{split="train"}[30m])[12h:10m])) > 0)
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.grpojob }} has a mean reward below half of its 12-hour maximum."
          runbook_url: docs/runbook.md#grpojobrewardcollapsed
      - alert: GRPOJobSamplerAndTrainerDisagree
        expr: |-
          max by (namespace, grpojob) (grpojob_logprob_mismatch{statistic="mean"}) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.grpojob }} has a mean logprob mismatch between engine and trainer above 0.05 nats per token."
          runbook_url: docs/runbook.md#grpojobsamplerandtrainerdisagree
      - alert: GRPOJobRestartLoop
        expr: |-
          sum by (namespace, grpojob) (increase(grpojob_operator_restarts_total[1h])) > 2.5
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.grpojob }} has restarted at least three times in the last hour."
          runbook_url: docs/runbook.md#grpojobrestartloop
      - alert: GRPOJobCheckpointTooOld
        expr: |-
          max by (namespace, grpojob) (grpojob_checkpoint_age_seconds) > 3 * 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.grpojob }} has not saved a checkpoint for three hours."
          runbook_url: docs/runbook.md#grpojobcheckpointtooold
