from pag_ipu import ops


def adam_rule(w, g, slots, step, lr, beta):
    m = beta * slots["m"] + (1 - beta) * g
    v = 0.99 * slots["v"] + 0.01 * g * g
    return w - lr * (m / (1 - beta**step)) / (ops.sqrt(v / (1 - 0.99**step)) + 1e-8), {"m": m, "v": v}
