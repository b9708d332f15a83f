# Installs the operator without Helm:  kubectl apply -k manifests
# The worker image is the --worker-image argument in operator.yaml.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [namespace.yaml, crd.yaml, operator.yaml]
