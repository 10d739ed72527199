apiVersion: apps/v1
kind: Deployment
metadata: {name: web, namespace: shop}
spec:
  template:
    metadata:
      labels: {app: web}
    spec:
      containers: [{name: main}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: db, namespace: shop}
spec:
  template:
    metadata:
      labels: {app: db}
    spec:
      containers:
        - name: main
          ports: [{name: sql, containerPort: 5432}]
---
apiVersion: batch/v1
kind: CronJob
metadata: {name: report, namespace: shop}
spec:
  jobTemplate:
    spec:
      template:
        metadata:
          labels: {app: report}
---
apiVersion: v1
kind: Service
metadata: {name: db, namespace: shop}
spec:
  selector: {app: db}
  ports: [{port: 15432, targetPort: sql}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: db
  namespace: shop
spec:
  podSelector: {matchLabels: {app: db}}
  ingress:
    - from:
        - ipBlock: {cidr: 198.51.100.0/24, except: [198.51.100.128/25]}
      ports: [{port: 9187}]
    - from:
        - podSelector: {matchLabels: {app: web}}
      ports: [{port: sql}]
---
apiVersion: policy.networking.k8s.io/v1alpha2
kind: ClusterNetworkPolicy
metadata:
  name: no-mail
spec:
  tier: Admin
  priority: 10
  subject: {namespaces: {}}
  egress:
    - action: Pass
      to: [{namespaces: {}}]
    - name: smtp
      action: Deny
      to: [{networks: [0.0.0.0/0, "::/0"]}]
      protocols: [{tcp: {destinationPort: {number: 25}}}]
