"""TRPO (Schulman et al. 2015, "Trust Region Policy Optimization").

A batch of experience says how to improve the policy only near the policy that gathered it. TRPO takes
the best step that it can find within a trust region, a mean KL divergence of δ from that policy. To
second order that is the natural gradient, and a line search checks the step on the exact problem.

Steps are numbered as in the post "A Closer Look At PPO and TRPO", and equations as in the paper.

    1.  Initialise the policy, θ_0.
    2.  For i = 0, 1, 2, ...
        2.1  Run π_θi, and estimate how good each action was.                  (section 5)
        2.2  Pose the problem: maximise the surrogate L(θ), with KL ≤ δ.       (eq. 14)
        2.3  Approximate it at θ_i, with
             2.3.1  the Fisher matrix F, the curvature of the KL,              (section 6)
             2.3.2  the policy gradient ĝ, the slope of L, and
             2.3.3  the longest step α along F⁻¹ĝ that keeps KL ≤ δ.           (appendix C)
        2.4  Propose Δ = α·F⁻¹ĝ.
        2.5  Shrink Δ until L improves and KL ≤ δ both hold. That gives θ_i+1.

--step tells the post's story in three parts: `vanilla` follows ĝ, `natural` follows F⁻¹ĝ, and `trpo`
adds the line search.

Not in the paper, each with the flag that undoes it:

    a critic and GAE in step 2.1, as in the GAE paper     --estimator single-path, or vine
    that critic has layer norm and ReLU                   --no-norm-critic
    observations are standardised (in common.py)          --no-norm-obs
    rewards are rescaled (in common.py)                   --no-norm-reward
    advantages are standardised                           --no-norm-adv
    δ falls to 0, and so does the critic's rate           --no-anneal-kl, --no-anneal-lr
    γ rises                                               --no-anneal-gamma
    F is damped                                           --cg-damping 0
    δ and the damping are per action dimension            --no-scale-kl --max-kl 0.01
    σ starts below 1                                      --init-log-std 0
    σ has a floor                                         --min-log-std -20

Train with our defaults, or with the paper's single path on our network. Its table 2 has 200 iterations of
50,000 steps for the swimmer, as here, and of a million for the walker.

    python trpo.py --env Walker2d-v4

    python trpo.py --env Walker2d-v4 --estimator single-path --num-envs 10 --num-steps 5000 \\
        --total-timesteps 10000000 --max-kl 0.01 --cg-damping 0 --init-log-std 0 --min-log-std -20 \\
        --no-norm-obs --no-norm-reward --no-norm-adv --no-anneal-kl --no-anneal-gamma --no-scale-kl
"""

import copy
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import common
from common import WORKERS, Batch, Gaussian, Rollout, Run, command_line, flag, gae, kl, measure, prepare


@dataclass
class Args:
    """Train an agent by TRPO."""

    env: str = flag("Walker2d-v4", "a Gymnasium id, or module:Id-v0 for an env of your own")
    seed: int = flag(1, "decides every random draw of the run", "[0, 4294967295]")
    total_timesteps: int = flag(1_000_000, "env steps to train for, rounded up to whole iterations", "[1, inf)")

    # The data
    estimator: Literal["gae", "single-path", "vine"] = flag("gae", "how to estimate the worth of an action")
    num_envs: int = flag(32, "N: envs that run side by side", "[1, 4096]")
    num_steps: int = flag(64, "T: steps in each env per iteration", "[1, inf)")
    gamma: float = flag(0.99, "gamma: the discount, at the start", "[0, 1]")
    anneal_gamma: bool = flag(True, "raise gamma until 1 - gamma is a quarter of what it was; not with vine")
    gae_lambda: float = flag(0.9, "lambda: 0 trusts the critic, 1 trusts the rewards", "[0, 1]")
    norm_obs: bool = flag(True, "standardise observations by their running statistics")
    norm_reward: bool = flag(True, "divide rewards by the running size of the return")
    norm_adv: bool = flag(True, "standardise each batch's advantages")
    vine_states: int = flag(2, "states of each env's trunk that vine branches from per iteration", "[1, inf)")
    vine_actions: int = flag(4, "K: actions that vine tries in each of those states", "[2, inf)")
    vine_steps: int = flag(50, "steps in each of vine's branches, at most", "[1, inf)")

    # The policy's step
    step: Literal["trpo", "natural", "vanilla"] = flag("trpo", "natural skips the line search, vanilla also skips F")
    max_kl: float = flag(0.006, "delta: the trust region, a bound on the mean KL; see --scale-kl", "(0, 1e30]")
    scale_kl: bool = flag(True, "multiply delta and the damping by the number of action dimensions")
    max_norm: float = flag(0.1, "epsilon: the Euclidean length of a vanilla step", "(0, 1e30]")
    anneal_kl: bool = flag(True, "lower delta, or a vanilla step's epsilon squared, linearly to 0 over the run")
    fisher: Literal["hessian", "empirical"] = flag("hessian", "F as the KL's Hessian, or the scores' covariance")
    cg_steps: int = flag(10, "conjugate gradient steps towards F^-1 g", "[1, inf)")
    cg_damping: float = flag(0.06, "added to the diagonal of F; see --scale-kl")
    backtrack_coef: float = flag(0.8, "beta: each try of the line search is this much of the last", "(0, 1)")
    backtrack_steps: int = flag(15, "tries before the line search gives up", "[1, inf)")

    # The critic's optimiser
    update_epochs: int = flag(5, "the critic's passes over each batch", "[1, inf)")
    num_minibatches: int = flag(4, "minibatches in each pass", "[1, inf)")
    learning_rate: float = flag(1e-3, "Adam's step size for the critic")
    anneal_lr: bool = flag(True, "lower that step size linearly to 0 over the run")

    # The networks
    actor_size: int = flag(64, "units in each of the policy's two hidden layers", "[1, 8192]")
    critic_size: int = flag(64, "units in each of the critic's two hidden layers", "[1, 8192]")
    norm_critic: bool = flag(True, "the critic has layer norm and ReLU, and not tanh")
    init_log_std: float = flag(-0.8, "log sigma at the start, for actions in [-1, 1]", "[-10, 10]")
    min_log_std: float = flag(-1.6, "log sigma stops learning if it falls to this floor", "[-20, 10]")

    # The run
    workers: int = flag(WORKERS, "processes that step envs, this one included; changes only the speed", "[1, 1024]")
    device: str = flag("cpu", "where the update runs, such as cuda")
    exp_name: str = flag(Path(__file__).stem, "a label for the run")
    run_dir: str = flag("", "where to write the run, if not in a new folder of runs/")
    resume: str = flag("", "a run directory to continue, with its own settings")
    keep_every: int = flag(0, "keep a checkpoint every so many iterations; 0 keeps only the latest")
    tensorboard: bool = flag(False, "also log for TensorBoard")


class Agent(nn.Module):
    """The policy π_θ(·|s), which is `agent(obs)`, and the critic V_φ(s)."""

    def __init__(self, obs_size: int, action_space: gym.Space, args: Args) -> None:
        super().__init__()

        def linear(inputs: int, outputs: int, gain: float = 2**0.5) -> nn.Linear:
            # Not in the paper: orthogonal weights, which keep the signal's size from layer to layer.
            layer = nn.Linear(inputs, outputs)
            nn.init.orthogonal_(layer.weight, gain)
            nn.init.zeros_(layer.bias)
            return layer

        def hidden(size: int, norm: bool = False) -> list[nn.Module]:
            # Not in the paper: layer norm and ReLU in place of the critic's tanh. Its values are then less noisy.
            squash = [nn.LayerNorm(size, elementwise_affine=False), nn.ReLU()] if norm else [nn.Tanh()]
            return [linear(obs_size, size), *squash, linear(size, size), *squash]

        # Not in the paper: small last layers, so that the first policy and values are alike in all states.
        action_size = gym.spaces.flatdim(action_space)
        self.actor = nn.Sequential(*hidden(args.actor_size), linear(args.actor_size, action_size, 0.01))
        # Not in the paper: the critic. Only GAE needs it. It shares no layer, or fitting it would move the policy.
        if args.estimator == "gae":
            self.critic = nn.Sequential(*hidden(args.critic_size, args.norm_critic), linear(args.critic_size, 1, 0.1))
        # Continuous actions are Gaussian, with a learned σ that is the same in all states.
        self.discrete = isinstance(action_space, gym.spaces.Discrete)
        if not self.discrete:
            if args.init_log_std <= args.min_log_std:
                raise common.RunError(f"--init-log-std must be above --min-log-std, which is {args.min_log_std}")
            self.log_std = nn.Parameter(torch.full([action_size], float(args.init_log_std)))
            self.min_log_std = args.min_log_std

    def forward(self, obs: Tensor) -> Distribution:
        # Either way, log_prob, entropy and KL give one number per state, so the maths needs no branch.
        if self.discrete:
            return Categorical(logits=self.actor(obs))
        # Not in the paper: a floor. The natural gradient can shrink σ to nothing in a few dozen steps, which ends
        # exploration, and δ lets μ move only in proportion to σ. Under the floor, log_std has no gradient, and stays.
        return Gaussian(self.actor(obs), self.log_std.clamp(min=self.min_log_std))

    def value(self, obs: Tensor) -> Tensor:
        return self.critic(obs).squeeze(-1)  # [B, 1] → [B]


def make_optimizer(agent: Agent, args: Args) -> torch.optim.Optimizer:
    """Adam, for the critic alone, if there is one. The policy takes TRPO's own step."""
    critic = [p for name, p in agent.named_parameters() if name.startswith("critic")]
    # Not in the paper: eps is 1e-5, not 1e-8, so that a gradient of mere rounding error moves nothing.
    return torch.optim.Adam([{"params": critic}], eps=1e-5, fused=True)


def collect(agent: Agent, rollout: Rollout, args: Args) -> Batch:
    """Step 2.1: run π_θi."""
    if args.estimator == "vine":
        return collect_vine(agent, rollout, args)
    # With no critic to stand in for the rest of an episode, single path must see each one to its end.
    return rollout.collect(agent, args.num_steps, whole_episodes=args.estimator == "single-path")


@torch.no_grad()
def estimate_advantages(agent: Agent, batch: Batch, args: Args) -> Batch:
    """The end of step 2.1: the batch, with Â_t filled in. Q̂ can serve as Â: on average, no baseline matters."""
    if args.estimator == "gae":
        # Not in the paper: GAE eq. 16, Â_t = Σ_l (γλ)^l δ_{t+l}. The critic's target is V + Â.
        values, next_values = batch.values(agent.value)
        advantages = gae(batch, values, next_values, args.gamma, args.gae_lambda)
        returns = values + advantages
    elif args.estimator == "single-path":
        # Section 5.1: Q̂_t = Σ_l γ^l r_{t+l}, to the episode's end. That is GAE with V = 0 and λ = 1.
        zeros = torch.zeros_like(batch.rewards)
        advantages = returns = gae(batch, zeros, zeros, args.gamma, 1)
    else:
        # Section 5.2: vine has measured each Q̂ by a rollout of its own.
        advantages = returns = batch.returns

    # Not in the paper: with mean 0 and deviation 1, the same settings suit every scale of reward.
    if args.norm_adv:
        std, mean = torch.std_mean(advantages, correction=0)
        advantages = (advantages - mean) / (std + 1e-8)
    return replace(batch, advantages=advantages, returns=returns)


def surrogate(pi: Distribution, batch: Batch, args: Args) -> Tensor:
    """Step 2.2, the objective L(θ), where `pi` is π_θ at the batch's states."""
    log_ratio = pi.log_prob(batch.actions) - batch.log_probs
    if args.estimator == "vine":
        return vine_surrogate(log_ratio, batch.advantages, args.vine_actions)
    # Eq. 14: L(θ) = Ê[π_θ(a|s) / q(a|s) · Â], where q drew the actions. Here q is π_θi.
    return (log_ratio.exp() * batch.advantages).mean()


def mean_kl(pi: Distribution, batch: Batch) -> Tensor:
    """Step 2.2, the constraint (eq. 12): Ê[KL(π_θi(·|s) ‖ π_θ(·|s))]."""
    # KL(π_θi ‖ π_θ) = E[log π_θi / π_θ]. The post's step 2.5 has the fraction upside down, which is never
    # above 0 and so would pass any step.
    return kl(batch.old_agent(batch.obs), pi).mean()


def gradient(y: Tensor, theta: list[nn.Parameter], create_graph: bool = False) -> Tensor:
    """∇_θ y as one flat vector, [P]. With `create_graph`, it can be differentiated in its turn."""
    return torch.cat([g.flatten() for g in torch.autograd.grad(y, theta, retain_graph=True, create_graph=create_graph)])


def fisher_product(pi: Distribution, batch: Batch, theta: list[nn.Parameter], args: Args) -> Callable:
    """Step 2.3.1: the function v ↦ F·v, at θ = θ_i. F itself is [P, P], and is never formed."""
    if args.fisher == "hessian":
        # Step 2.3.1.2: F = ∇²KL. At θ_i the KL compares π with itself, so its value and its gradient
        # are 0. Its Hessian is not: that is the curvature at the bottom of the bowl.
        curved = mean_kl(pi, batch)
    else:
        # Step 2.3.1.1: F = Ê[∇log π(a|s) · ∇log π(a|s)ᵀ] at the sampled actions, which the post leaves out.
        # It equals the Hessian form only in expectation. It is itself the Hessian of ½·Ê[(log π_θ / π_θi)²]:
        # the other term of the product rule has the factor log π_θ / π_θi, which is 0 at θ_i.
        log_probs = pi.log_prob(batch.actions)
        curved = (log_probs - log_probs.detach()).square().mean() / 2

    # Appendix C.1: for a Hessian, F·v = ∇(∇curved · v), which costs one more backward pass.
    slope = gradient(curved, theta, create_graph=True)
    # Not in the paper: damping. The batch says nothing of some directions, where F⁻¹ would blow up noise.
    # From here on "F" is F + damping·I, so the real KL tends to come out under δ.
    return lambda v: gradient(slope @ v, theta) + args.cg_damping * v


def conjugate_gradient(product: Callable, g: Tensor, steps: int) -> Tensor:
    """Appendix C: x ≈ F⁻¹g, from products F·v alone. Each step minimises ½·xᵀFx − gᵀx along a new direction."""
    x, residual, direction = torch.zeros_like(g), g, g
    for _ in range(steps):
        f_direction = product(direction)
        curvature = direction @ f_direction
        if curvature <= 0 or residual.norm() <= 1e-6 * g.norm():  # solved, and the next line would be 0 / 0
            break
        length = (residual @ residual) / curvature
        x = x + length * direction
        # The next direction is what is left of g, less its part that would undo the steps so far.
        previous, residual = residual, residual - length * f_direction
        direction = residual + (residual @ residual) / (previous @ previous) * direction
    return x


def propose_step(agent: Agent, batch: Batch, theta: list[nn.Parameter], args: Args) -> Tensor:
    """Steps 2.3 and 2.4: Δ, the best step if L were linear and the KL quadratic. [P]"""
    pi = agent(batch.obs)

    # Step 2.3.1: F, as a product.
    product = fisher_product(pi, batch, theta, args)

    # Step 2.3.2: ĝ = ∇L(θ_i) = Ê[∇log π(a|s) · Â]. The post draws a from a "p" that it never defines: it is π_θi.
    g = gradient(surrogate(pi, batch, args), theta)

    # Eq. 18: if the trust region is a ball of weights, ‖Δ‖ ≤ ε, the best step is along ĝ itself.
    if args.step == "vanilla":
        return args.max_norm * nn.functional.normalize(g, dim=0)

    # Eq. 17: if it is a ball of policies, the best step is along the natural gradient, x = F⁻¹ĝ.
    # The post inverts F. Solving F·x = ĝ needs only the products of step 2.3.1.
    x = conjugate_gradient(product, g, args.cg_steps)

    # Step 2.3.3 (appendix C). Near θ_i, KL ≈ ½·ΔᵀFΔ, which reaches δ at α = √(2δ / xᵀFx).
    # The post's introduction has F⁻¹ in place of that F. If ĝ = 0, there is nowhere to go.
    alpha = torch.sqrt(2 * args.max_kl / (x @ product(x))) if x.any() else 0

    # Step 2.4.
    return alpha * x


@torch.no_grad()
def line_search(agent: Agent, batch: Batch, theta: list[nn.Parameter], step: Tensor, args: Args) -> float:
    """Step 2.5: move to θ_i + βʲ·Δ for the first j that passes. Returns βʲ, or 0 if none does."""
    theta_i = parameters_to_vector(theta)
    surrogate_i = surrogate(agent(batch.obs), batch, args)
    for j in range(args.backtrack_steps):
        # Step 2.5.1.
        vector_to_parameters(theta_i + args.backtrack_coef**j * step, theta)

        # Step 2.5.2: Δ came from approximations, so check the real L and the real KL. The post asks
        # for L ≥ 0, but L(θ_i) is the mean of Q̂, which need not be 0.
        pi = agent(batch.obs)
        if surrogate(pi, batch, args) > surrogate_i and mean_kl(pi, batch) <= args.max_kl:
            return args.backtrack_coef**j

    # The post does not say what to do if every try fails: go back to exactly θ_i.
    vector_to_parameters(theta_i, theta)
    return 0.0


def update(agent: Agent, optimizer: torch.optim.Optimizer, batch: Batch, args: Args, progress: float) -> dict:
    """Steps 2.1 to 2.5, but for gathering the data: from θ_i to θ_i+1. `progress` goes from 0 to 1 over the run."""
    # Not in the paper: a trust region that shrinks, so that the policy settles. δ is a squared length, as is ε².
    if args.anneal_kl:
        args = replace(args, max_kl=(1 - progress) * args.max_kl, max_norm=(1 - progress) ** 0.5 * args.max_norm)
    # Not in the paper: the KL, and so F, is a sum over action dimensions. Hopper has 3 and Humanoid 17.
    if args.scale_kl:
        dimensions = batch.actions[0].numel()
        args = replace(args, max_kl=dimensions * args.max_kl, cg_damping=dimensions * args.cg_damping)
    # Not in the paper: γ rises. A short horizon gets a robot moving, and a long one makes it mind a fall.
    if args.anneal_gamma:
        args = replace(args, gamma=common.annealed(args.gamma, progress))

    # The end of step 2.1.
    batch = estimate_advantages(agent, batch, args)

    # Steps 2.2 to 2.4. θ is all of the policy, log σ included.
    theta = [p for name, p in agent.named_parameters() if not name.startswith("critic")]
    step = propose_step(agent, batch, theta, args)

    # Step 2.5. The natural and vanilla gradients take their step on trust.
    if args.step == "trpo":
        step_fraction = line_search(agent, batch, theta, step, args)
    else:
        step_fraction = 1.0
        vector_to_parameters(parameters_to_vector(theta).detach() + step, theta)

    # Not in the paper: fit the critic, by least squares. It comes last, as in the GAE paper's section 6.1:
    # a critic that had already fitted this batch would bias its advantages towards 0.
    learning_rate = args.learning_rate * (1 - progress if args.anneal_lr else 1)
    if args.estimator == "gae":
        optimizer.param_groups[0]["lr"] = learning_rate
        for _ in range(args.update_epochs):
            for minibatch in batch.minibatches(args.num_minibatches):
                optimizer.zero_grad()
                nn.functional.mse_loss(agent.value(minibatch.obs), minibatch.returns).backward()
                optimizer.step()

    # For the log: where the update has ended up, on the whole batch.
    with torch.no_grad():
        pi = agent(batch.obs)
        return measure(pi, agent.value(batch.obs) if args.estimator == "gae" else None, batch) | {
            "losses/policy_loss": -surrogate(pi, batch, args).item(),
            "charts/step_fraction": step_fraction,
            "charts/learning_rate": learning_rate,
        }


def train(args: Args) -> Path:
    """The outer loop. Returns the run's directory."""
    args = prepare(args)
    with Rollout(args) as rollout:
        # Step 1.
        agent = Agent(rollout.obs_size, rollout.action_space, args).to(args.device)
        optimizer = make_optimizer(agent, args)
        if args.estimator == "vine":
            check_vine(agent, rollout, args)

        # Step 2.
        with Run(args, __file__, agent, optimizer, rollout) as run:
            while (progress := rollout.steps / args.total_timesteps) < 1:
                # Step 2.1: the data.
                batch = collect(agent, rollout, args)

                # Its estimates, and steps 2.2 to 2.5.
                run.log(update(agent, optimizer, batch, args, progress))
    return run.dir


# ----------------- Vine (section 5.2). Only --estimator vine uses this section: you may delete it. -----------------


def vine_surrogate(log_ratio: Tensor, q: Tensor, num_actions: int) -> Tensor:
    """Eq. 16: L_n = Σ_k w_k·Q̂_k / Σ_k w_k with w_k = π_θ(a_k|s_n) / π_θi(a_k|s_n), averaged over the states n."""
    # The weights of a state sum to 1, so adding a constant to its Q̂ changes no gradient: no baseline is needed.
    weights = log_ratio.view(-1, num_actions).softmax(1)  # [states × K] → [states, K]
    return (weights * q.view(-1, num_actions)).sum(1).mean()


def collect_vine(agent: Agent, rollout: Rollout, args: Args) -> Batch:
    """Grow a trunk in each env, and branch from it now and then. The batch has K rows for each state."""
    branches = []
    for segment in range(args.vine_states + 1):
        # The trunks run T steps on average. Gaps of geometric length give every state the same chance of
        # joining the rollout set, which even gaps would not in an env that repeats itself.
        gap = int(torch.empty(()).geometric_((args.vine_states + 1) / (args.num_steps + 1)))
        # The normalisers may move only after the last branch.
        rollout.collect(agent, gap, adapt=segment == args.vine_states)
        if segment < args.vine_states:
            branches += try_actions(agent, rollout, args)

    obs, actions, q, steps = (torch.from_numpy(np.array(x)).to(args.device) for x in zip(*branches, strict=True))
    rollout.steps += int(steps.sum())
    # Each row is a whole branch, so nothing follows from it, and Q̂ is all of its reward.
    old_agent, q, ends = copy.deepcopy(agent).requires_grad_(False), q.float(), torch.ones_like(q, dtype=torch.bool)
    return Batch(old_agent, obs, actions, old_agent(obs).log_prob(actions), q, obs, ends, ends, q, q)


def try_actions(agent: Agent, rollout: Rollout, args: Args) -> list[tuple]:
    """From the present state s of each env, run K branches. Returns (s, a, Q̂, steps taken) for each."""
    policy, normalize, seed = copy.deepcopy(agent).cpu(), rollout.normalize, common.new_seed()

    def in_each_process(share: common.Envs) -> list[tuple]:
        trunk_obs, rewinds = share.obs.copy(), [bookmark(env) for env in share.envs.values()]
        with common.seeded(seed):
            start = normalize(trunk_obs)
            first_actions = policy(start).sample([args.vine_actions]).numpy()  # [K, N, ...]
            q, steps = np.zeros(first_actions.shape[:2]), np.zeros(first_actions.shape[:2], int)
            for k, actions in enumerate(first_actions):
                # Common random numbers: the K branches of a state share the policy's noise and the env's,
                # so their returns differ only through the first action.
                with common.seeded(seed + 1):
                    running = list(share.envs)
                    for t in range(args.vine_steps):
                        legal = share.to_env(actions)
                        for i, obs, reward, _, ended in [(i, *share.step(i, legal[i])) for i in running]:
                            share.observe(i, obs, reward)
                            q[k, i] += args.gamma**t * reward
                            steps[k, i] += 1
                            if ended:
                                running.remove(i)
                        if not running:
                            break
                        actions = policy(normalize(share.obs)).sample().numpy()
                share.obs[:] = trunk_obs
                for rewind in rewinds:
                    rewind()
        return [(start[i].numpy(), a[i], q[k, i], steps[k, i]) for i in share.envs for k, a in enumerate(first_actions)]

    return [branch for of_share in rollout.map(in_each_process) for branch in of_share]


def bookmark(env: Any) -> Callable[[], None]:
    """A function that rewinds `env` to this moment: its simulator, its random stream, its wrappers' counters."""
    layers = [env]
    while isinstance(layers[-1], gym.Wrapper):
        layers.append(layers[-1].env)

    # Every attribute is copied, but for the large ones that never change. MuJoCo's data is copied in place and
    # whole: positions and velocities alone, or even its integration state, do not replay Ant's rewards.
    mujoco, data = sys.modules.get("mujoco"), getattr(layers[-1], "data", None)
    data_then = copy.copy(data) if mujoco and isinstance(data, mujoco.MjData) else None
    kept = [*layers, *(x for layer in layers for x in vars(layer).values() if isinstance(x, gym.Space))]
    if data_then is not None:
        kept += [data, layers[-1].model, getattr(layers[-1], "mujoco_renderer", None)]

    def copied(attributes: list[dict]) -> list[dict]:
        return copy.deepcopy(attributes, memo={id(x): x for x in kept})

    attributes_then = copied([vars(layer) for layer in layers])

    def rewind() -> None:
        for layer, attributes in zip(layers, copied(attributes_then), strict=True):
            layer.__dict__ = attributes
        if mujoco and data_then is not None:
            mujoco.mj_copyData(data, layers[-1].model, data_then)

    return rewind


def check_vine(agent: Agent, rollout: Rollout, args: Args) -> None:
    """Refuse settings that vine cannot meet, and an env that does not do the same again once rewound."""
    if args.vine_states >= args.num_steps:
        raise common.RunError("--vine-states must be less than --num-steps")
    if args.num_envs * args.vine_states * args.vine_actions > rollout.max_steps:
        raise common.RunError(f"--num-envs x --vine-states x --vine-actions is over the limit of {rollout.max_steps}")

    def replay(share: common.Envs, actions: np.ndarray) -> list:
        rewind, outcomes = bookmark(share.envs[0]), []
        for action in share.to_env(actions):
            obs, reward, terminated, ended = share.step(0, action)
            outcomes.append(np.r_[obs, reward, terminated, ended].tobytes())
            if ended:
                share.envs[0].reset()
        rewind()
        return outcomes

    refusal = f"vine must rewind the env, but {args.env} does not replay from a copy of its state"
    rollout.reset()
    actions = agent(torch.zeros(200, rollout.obs_size, device=args.device)).sample().cpu().numpy()
    try:
        first, again = (replay(rollout.envs, actions) for _ in range(2))
    except Exception as error:
        raise common.RunError(f"{refusal}: {error!r}") from error
    if first != again:
        raise common.RunError(refusal)


# ------------------------------------------------- End of vine -------------------------------------------------

main = partial(command_line, train, Args)

if __name__ == "__main__":
    main()
