"""Learn a FlatQuant transform with optax, from a plain rotation, and pack the result."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxcube import learn

rng = np.random.default_rng(0)
channel_sizes = rng.lognormal(sigma=1.2, size=256)  # a few are outliers
x = np.float32(rng.normal(size=(1024, 256)) * channel_sizes)
w = np.float32(rng.normal(size=(128, 256)))
train, held_out = x[:512], x[512:]

start = learn.Transform.hadamard(256).replace(channel_scale=jnp.ones(256, jnp.float32))
optimiser = optax.adamw(optax.cosine_decay_schedule(3e-2, 150))


def twin(parameters):
    return learn.FakeQuantLinear(parameters.move(start), w, weight_clip=0.8)


@jax.jit
def step(parameters, state):
    gradient = jax.grad(lambda p: jnp.square(twin(p)(train) - train @ w.T).mean())(parameters)
    updates, state = optimiser.update(gradient, state, parameters)
    return optax.apply_updates(parameters, updates), state


parameters = learn.Parameters.zeros(start)
state = optimiser.init(parameters)
for _ in range(150):
    parameters, state = step(parameters, state)

layer = twin(parameters).pack(x.dtype)
print(learn.report(layer, held_out, w))
