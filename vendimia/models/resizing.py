"""What `decode` and `BackboneSpec.square` do to a picture's pixels, as ONNX, for an exported model."""

import re

from onnx import ModelProto, TensorProto, compose, helper, parser

from vendimia.models.spec import BackboneSpec

# Pillow's bicubic filter. Sizes are (height, width), and `picture` has shape (H, W, C).
# Resize is given (1, C, H, W): OpenCV resizes the last two axes whichever ones the graph names, without an error.
_RESIZE = 'Resize <mode = "cubic", cubic_coeff_a = -0.5, antialias = 1, exclude_outside = 1>'
_CONSTANTS = """
    int64[1] i0 = {0}, int64[1] i1 = {1}, int64[1] i2 = {2}, int64[1] i3 = {3}, int64[1] i4 = {4},
    int64[1] last = {-1}, int64[2] sides = {SIZE, SIZE}, int64[4] rows = {1, 3, -1, 1},
    int64[2] axes = {2, 3}, int64[6] add_alpha = {0, 0, 0, 0, 0, 1}, uint8 full = {255},
    double one = {1}, double bound = {BOUND}, double side = {SIZE}, double shortest = {SHORTEST},
    float opaque = {255}, float grey = {128}, float black = {0}, float tiny = {1}, float half = {0.5},
    float light = {225}, float dark = {40}, float light_share = {0.25}, float dark_share = {0.1},
    float[3] luma = {0.299, 0.587, 0.114}
"""
_BOUNDED = f"""
    with_alpha = Pad (picture, add_alpha, full)
    colours = Slice (with_alpha, i0, i3, i2)
    alpha = Slice (with_alpha, i3, i4, i2)
    least = ReduceMin <keepdims = 0> (alpha)
    is_opaque = Equal (least, full)
    flat = If (is_opaque) <
        then_branch = kept () => (uint8[?, ?, 3] same) {{ same = Identity (colours) }},
        else_branch = backed () => (uint8[?, ?, 3] composite) {{
            values = Cast <to = 1> (colours)
            weights = Cast <to = 1> (alpha)
            plane = MatMul (values, luma)
            brightness = Unsqueeze (plane, i2)
            total = ReduceSum <keepdims = 0> (weights)
            mass = Max (total, tiny)
            is_light = Greater (brightness, light)
            is_dark = Less (brightness, dark)
            lights = Where (is_light, weights, black)
            darks = Where (is_dark, weights, black)
            light_mass = ReduceSum <keepdims = 0> (lights)
            dark_mass = ReduceSum <keepdims = 0> (darks)
            lightness = Div (light_mass, mass)
            darkness = Div (dark_mass, mass)
            shows_on_white = Less (lightness, light_share)
            shows_on_black = Less (darkness, dark_share)
            not_white = Where (shows_on_black, black, grey)
            backdrop = Where (shows_on_white, opaque, not_white)
            cover = Div (weights, opaque)
            contrast = Sub (values, backdrop)
            shown = Mul (contrast, cover)
            mixed = Add (shown, backdrop)
            rounded = Round (mixed)
            composite = Cast <to = 2> (rounded)
        }}
    >
    given = Shape <end = 2> (flat)
    extent = Cast <to = 11> (given)
    area = ReduceProd <keepdims = 0> (extent)
    room = Div (bound, area)
    factor = Sqrt (room)
    shrink = Min (factor, one)
    shrunk = Mul (extent, shrink)
    floored = Floor (shrunk)
    within = Max (floored, one)
    bounded_sides = Cast <to = 7> (within)
    bounded_shape = Concat <axis = 0> (i1, i3, bounded_sides)
    planes = Transpose <perm = [2, 0, 1]> (flat)
    batch = Unsqueeze (planes, i0)
    bounded = {_RESIZE} (batch, , , bounded_shape)
"""
_FITS = {
    "crop": f"""
    narrow = ReduceMin (bounded_sides)
    spare = Sub (bounded_sides, narrow)
    starts = Div (spare, i2)
    stops = Add (starts, narrow)
    middle = Slice (bounded, starts, stops, axes)
    square_shape = Concat <axis = 0> (i1, i3, sides)
    fitted = {_RESIZE} (middle, , , square_shape)
""",
    "pad": f"""
    longest = ReduceMax <keepdims = 0> (within)
    stretched = Mul (within, side)
    scaled = Div (stretched, longest)
    whole = Round (scaled)
    limited = Max (whole, shortest)
    inner_sides = Cast <to = 7> (limited)
    inner_shape = Concat <axis = 0> (i1, i3, inner_sides)
    inner_bytes = {_RESIZE} (bounded, , , inner_shape)
    inner = Cast <to = 1> (inner_bytes)
    ends = Concat <axis = 0> (i0, last)
    top_bottom = Gather <axis = 2> (inner, ends)
    left_right = Gather <axis = 3> (inner, ends)
    across = Reshape (top_bottom, rows)
    down = Reshape (left_right, rows)
    border = Concat <axis = 2> (across, down)
    length = Shape <start = 2, end = 3> (border)
    ordered, order = TopK <axis = 2> (border, length)
    upper = Div (length, i2)
    lower = Sub (upper, i1)
    above = Gather <axis = 2> (ordered, upper)
    below = Gather <axis = 2> (ordered, lower)
    both = Add (above, below)
    mean = Mul (both, half)
    median = Floor (mean)
    margins = Sub (sides, inner_sides)
    before = Div (margins, i2)
    after = Sub (margins, before)
    pads = Concat <axis = 0> (i0, i0, before, i0, i0, after)
    relative = Sub (inner, median)
    padded = Pad (relative, pads)
    filled = Add (padded, median)
    fitted = Cast <to = 2> (filled)
""",
}


def squaring(spec: BackboneSpec) -> str:
    """A graph from one `picture` to its `square`, in ONNX's text format."""
    numbers = {"SIZE": spec.size, "BOUND": spec.bound, "SHORTEST": int(spec.size / spec.max_aspect)}
    constants = _CONSTANTS
    for name, value in numbers.items():
        constants = constants.replace(name, str(value))
    signature = f"(uint8[?, ?, ?] picture) => (uint8[1, {spec.size}, {spec.size}, 3] square)"
    nodes = f"{_BOUNDED}{_FITS[spec.fit]} square = Transpose <perm = [0, 2, 3, 1]> (fitted)"
    return f"squaring {signature} <{constants}> {{{nodes}}}"


def in_batches(model: ModelProto, spec: BackboneSpec) -> ModelProto:
    """From a model of one square, one of N pictures of any size. Each still runs alone, as it does in `predict`."""
    fit, network = parser.parse_graph(squaring(spec)), compose.add_prefix_graph(model.graph, "one/")
    names = [output.name for output in model.graph.output]
    kinds = [output.type.tensor_type.elem_type for output in network.output]
    nodes = [*fit.node, helper.make_node("Identity", ["square"], [network.input[0].name]), *network.node]
    nodes += [helper.make_node("Squeeze", [f"one/{name}", "i0"], [f"row/{name}"]) for name in names]
    rows = [helper.make_tensor_value_info(f"row/{name}", kind, None) for name, kind in zip(names, kinds, strict=True)]
    constants = [each for each in fit.initializer if re.search(rf"\b{each.name}\b", _BOUNDED + _FITS[spec.fit])]
    body = helper.make_graph(nodes, "one", fit.input, rows, [*constants, *network.initializer])
    graph = helper.make_graph(
        [helper.make_node("Scan", ["pixels"], names, body=body, num_scan_inputs=1)],
        "model",
        [helper.make_tensor_value_info("pixels", TensorProto.UINT8, ["pictures", "height", "width", "channels"])],
        [
            helper.make_tensor_value_info(name, kind, shape)
            for name, kind, shape in zip(names, kinds, (["pictures", "classes"], ["pictures"]), strict=True)
        ],
    )
    return helper.make_model(graph, ir_version=model.ir_version, opset_imports=model.opset_import)
