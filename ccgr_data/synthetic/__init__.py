"""The demo's synthetic walkers. No torch.

people -> gait (joints in 3-D) -> figure (spheres on the joints) -> camera (frames) -> tree (files)
"""

from ccgr_data.synthetic.tree import VERSION, write_tree

__all__ = ["VERSION", "write_tree"]
