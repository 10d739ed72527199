{{- /* A template, since Helm never upgrades the files of a crds directory. */ -}}
{{- if not .Values.uninstall }}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: subnetclaims.overlay.internal
spec:
  group: overlay.internal
  scope: Cluster
  names:
    kind: SubnetClaim
    plural: subnetclaims
    singular: subnetclaim
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          description: A node's claim to a block of the pod network. Agents make and release these.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [node, nodeUID, subnet]
              properties:
                {{- range list "node" "nodeUID" "subnet" }}
                {{ . }}:
                  type: string
                  maxLength: 253
                  x-kubernetes-validations:
                    - rule: self == oldSelf
                      message: cannot be changed; delete the claim instead
                {{- end }}
                confirmed:
                  type: boolean
      additionalPrinterColumns:
        - { name: Node, type: string, jsonPath: .spec.node }
        - { name: Subnet, type: string, jsonPath: .spec.subnet }
        - { name: Confirmed, type: boolean, jsonPath: .spec.confirmed }
        - { name: Age, type: date, jsonPath: .metadata.creationTimestamp }
{{- end }}
