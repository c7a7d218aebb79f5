"""The layer's gradients under `create_graph=True`, in forms that can be differentiated again."""
