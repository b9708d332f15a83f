{{- $role := ternary "Role" "ClusterRole" .Values.singleNamespace -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name }}-operator
  namespace: {{ .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $role }}
metadata:
  name: {{ .Release.Name }}-operator
  {{- if .Values.singleNamespace }}
  namespace: {{ .Release.Namespace }}
  {{- end }}
rules:
  - apiGroups: [grpojob.dev]
    resources: [grpojobs]
    verbs: [get, list, watch, delete] # delete is for ttlSecondsAfterFinished
  - apiGroups: [grpojob.dev]
    resources: [grpojobs/status]
    verbs: [update]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, create, patch, delete] # patch stops the sidecars of a finished pod
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get] # to check that an edited job's ConfigMaps exist
  - apiGroups: [""]
    resources: [services, secrets]
    verbs: [create]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get, create, patch] # patch expands the claims that the operator created
  - apiGroups: [""]
    resources: [events]
    verbs: [list, create]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $role }}Binding
metadata:
  name: {{ .Release.Name }}-operator
  {{- if .Values.singleNamespace }}
  namespace: {{ .Release.Namespace }}
  {{- end }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $role }}
  name: {{ .Release.Name }}-operator
subjects:
  - kind: ServiceAccount
    name: {{ .Release.Name }}-operator
    namespace: {{ .Release.Namespace }}
