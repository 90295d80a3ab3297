"""`fused_moe`: a layer of routed experts, and its gradients."""
