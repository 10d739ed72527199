{{- /* RBAC cannot tell one agent from another. A pod's token names its node, and these rules use that. */ -}}
{{- if include "overlay.hasAdmissionPolicy" . }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: overlay-own-node
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [nodes/status]
        operations: [UPDATE]
      - apiGroups: [overlay.internal]
        apiVersions: ["*"]
        resources: [subnetclaims]
        operations: [CREATE, UPDATE, DELETE]
  matchConditions:
    {{- include "overlay.isAgentPod" . | nindent 4 }}
  variables:
    - name: node
      expression: request.userInfo.extra["authentication.kubernetes.io/node-name"][0]
    - name: target
      expression: "oldObject != null ? oldObject : object"
    - name: owner
      expression: >-
        request.kind.kind == "Node" ? variables.target.metadata.name : variables.target.spec.node
    # The garbage collector deletes the others when their Node goes.
    - name: removesUnownedClaim
      expression: request.operation == "DELETE" && !has(oldObject.metadata.ownerReferences)
  validations:
    - expression: variables.owner == variables.node || variables.removesUnownedClaim
      messageExpression: >-
        "the agent on " + variables.node + " may not change what belongs to " +
        string(variables.owner) + "; if it should be that node's agent, correct its --node-name"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: overlay-own-node
spec:
  policyName: overlay-own-node
  validationActions: [Deny]
{{- if and (not .Values.uninstall) (eq (.Values.subnetSource | default "auto") "allocate") (semverCompare ">=1.31.0-0" .Capabilities.KubeVersion.Version) }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: overlay-free-subnet
spec:
  # The API server can take 30 s to find a new CRD, and `Fail` would hold up the first claims.
  failurePolicy: Ignore
  paramKind:
    apiVersion: overlay.internal/v1
    kind: SubnetClaim
  matchConstraints:
    resourceRules:
      - apiGroups: [overlay.internal]
        apiVersions: ["*"]
        resources: [subnetclaims]
        operations: [CREATE, UPDATE]
  matchConditions:
    {{- include "overlay.isAgentPod" . | nindent 4 }}
    - name: both-are-confirmed
      expression: >-
        object.spec.?confirmed.orValue(false) && params.spec.?confirmed.orValue(false) &&
        object.spec.node != params.spec.node && isCIDR(params.spec.subnet)
  validations:
    - expression: >-
        isCIDR(object.spec.subnet) &&
        !cidr(object.spec.subnet).containsCIDR(cidr(params.spec.subnet)) &&
        !cidr(params.spec.subnet).containsCIDR(cidr(object.spec.subnet))
      messageExpression: >-
        string(object.spec.subnet) + " must be a range outside " + string(params.spec.subnet) +
        " of node " + string(params.spec.node) + "; claim a free block"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: overlay-free-subnet
spec:
  policyName: overlay-free-subnet
  validationActions: [Deny]
  # The rule runs once for each claim that exists.
  paramRef:
    selector: {}
    parameterNotFoundAction: Allow
{{- end }}
{{- end }}

{{- /* An agent outside a pod has a token that an administrator made, and it names no node. */ -}}
{{- define "overlay.isAgentPod" -}}
- name: is-an-agent-in-a-pod
  expression: >-
    request.userInfo.username == "system:serviceaccount:overlay-system:overlay" &&
    has(request.userInfo.extra) && "authentication.kubernetes.io/node-name" in request.userInfo.extra
{{- end }}
