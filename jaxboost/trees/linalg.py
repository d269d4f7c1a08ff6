"""Solving many small symmetric systems at once. They lie along the last axes, and so vectorise."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

Matrices = Float[Array, "size size *systems"]
Vectors = Float[Array, "size *systems"]

_SINGULAR = 1e-5  # a pivot or eigenvalue this small beside the diagonal is float32 rounding
_MAX_UNROLLED = 4


def diagonal(matrices: Matrices) -> Vectors:
    """Each matrix's diagonal."""
    index = jnp.arange(len(matrices))
    return matrices[index, index]


def with_diagonal(matrices: Matrices, replacement: Vectors) -> Matrices:
    """Replace each matrix's diagonal."""
    is_diagonal = jnp.eye(len(matrices), dtype=bool).reshape(
        matrices.shape[:2] + (1,) * (matrices.ndim - 2)
    )
    return jnp.where(is_diagonal, replacement[None], matrices)


def solve(matrices: Matrices, vectors: Vectors) -> tuple[Vectors, Bool[Array, "*systems"]]:
    """Solve by Gauss-Jordan elimination, and say whether each matrix is positive semi-definite.

    An unknown that the earlier ones make redundant is 0.
    """
    size = len(vectors)
    noise = _SINGULAR * jnp.abs(diagonal(matrices))
    index = jnp.arange(size).reshape(-1, *(1,) * vectors.ndim)

    def eliminate(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        table, definite = state
        pivot = table[k, k]
        row = table[k] * (1 / jnp.where(pivot > noise[k], pivot, jnp.inf))[None]
        table = jnp.where(index == k, row[None], table - table[:, k, None] * row[None])
        return table, definite & (pivot >= -noise[k])

    augmented = jnp.concatenate([matrices, vectors[:, None]], axis=1)
    start = (augmented, jnp.ones(vectors.shape[1:], bool))
    table, definite = lax.fori_loop(0, size, eliminate, start, unroll=size <= _MAX_UNROLLED)
    return table[:, -1], definite


@jax.custom_jvp
def least_norm_solve(
    matrices: Float[Array, "size size systems"], vectors: Float[Array, "size systems"]
) -> Float[Array, "size systems"]:
    """Apply the pseudo-inverse, on a unit diagonal and with negative eigenvalues mirrored."""
    scale = jnp.where(diagonal(matrices) > 0, lax.rsqrt(diagonal(matrices)), 0)
    values, bases = jnp.linalg.eigh(jnp.moveaxis(matrices * scale[None] * scale[:, None], 2, 0))
    along = jnp.einsum("sij,is->sj", bases, vectors * scale, precision="highest")
    along *= jnp.where(jnp.abs(values) > _SINGULAR, 1 / jnp.abs(values), 0)
    return scale * jnp.einsum("sij,sj->is", bases, along, precision="highest")


@least_norm_solve.defjvp
def _least_norm_solve_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Differentiate A·x = b as dx = A⁺(db - dA·x).

    Eigenvectors have no derivative where eigenvalues tie, as they do at every unused node.
    """
    matrices, vectors = primals
    matrix_tangents, vector_tangents = tangents
    solution = least_norm_solve(matrices, vectors)
    identity = jnp.eye(len(solution), dtype=solution.dtype)
    identities = jnp.broadcast_to(identity[..., None], matrices.shape)
    inverse = jax.vmap(least_norm_solve, (None, 0))(matrices, identities)
    residual = vector_tangents - (matrix_tangents * solution[None]).sum(axis=1)
    return solution, (inverse * residual[None]).sum(axis=1)
