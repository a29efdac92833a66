"""What to do with a bundle that has been validated."""

from sharktank_like.building.readme import generate_flags
from sharktank_like.bundle.folder import Bundle
from sharktank_like.runtime.devices import Placement
from sharktank_like.tools._command import suggest


def suggest_running(bundle: Bundle, placement: Placement) -> None:
    if placement.obstacle(bundle.manifest):
        suggest("validate", bundle.folder, flags="--self-check  # on the device that it is for")
    elif bundle.manifest.interface:
        suggest("benchmark", bundle.folder)
    elif flags := generate_flags(bundle):
        suggest("generate", bundle.folder, flags=flags)
