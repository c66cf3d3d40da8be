# kubectl apply -k deploy/kubernetes
# Only server.yaml works on a bare cluster: drop the lines for whatever yours has not installed.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tokamak
resources:
  - server.yaml
  - routing.yaml # needs the Gateway API, its Inference Extension and a Gateway
  - picker.yaml # goes with routing.yaml
  - monitoring.yaml # needs the Prometheus Operator
  - autoscaling.yaml # needs KEDA and monitoring.yaml
images:
  - name: tokamak
    newName: registry.example.com/tokamak # where you pushed the image
    newTag: 0.1.0
configMapGenerator:
  - name: tokamak
    files: [config.yaml]
