"""PPO with the clipped objective (Schulman et al. 2017, "Proximal Policy Optimization Algorithms").

A batch of experience says how to improve the policy only near the policy that gathered it. PPO-clip
reuses each batch for several epochs of gradient ascent, and keeps that safe by paying nothing for
moving an action's probability by more than a factor of 1 ± ε.

Steps are numbered as in the post "A Closer Look At PPO and TRPO", and equations as in the paper.

    1.  Initialise the policy and the critic, θ_0.
    2.  For i = 0, 1, 2, ...
        2.1-2.3  Run π_θi for T steps in each of N envs.
        2.4      Estimate the advantages Â_t by GAE.                           (eqs. 11, 12)
        2.5      For each minibatch of K epochs, build the objective from
                 2.5.1  the clipped surrogate L^CLIP,                          (eq. 7)
                 2.5.2  the critic's squared error L^VF,
                 2.5.3  the policy's entropy S:
                 2.5.4  L = L^CLIP − c1·L^VF + c2·S,                           (eq. 9)
        2.6      and take an Adam step up L. The last one gives θ_i+1.

Not in the paper, each with the flag that undoes it:

    observations are standardised (in common.py)          --no-norm-obs
    rewards are rescaled (in common.py)                   --no-norm-reward
    advantages are standardised                           --no-norm-adv
    advantages are recomputed in each epoch               --no-recompute-adv
    the learning rates fall to 0                          --no-anneal-lr
    γ rises                                               --no-anneal-gamma
    the gradient's norm is clipped                        --max-grad-norm 0
    the critic has layer norm and ReLU                    --no-norm-critic
    the critic has its own learning rate                  --critic-learning-rate
    σ starts below 1                                      --init-log-std 0

Train with our defaults, or with the paper's MuJoCo settings (its table 3):

    python ppo_clip.py --env Walker2d-v4

    python ppo_clip.py --env Walker2d-v4 --num-envs 1 --num-steps 2048 --num-minibatches 32 \\
        --update-epochs 10 --learning-rate 3e-4 --critic-learning-rate 3e-4 --no-norm-critic \\
        --clip-coef 0.2 --gae-lambda 0.95 --init-log-std 0 --max-grad-norm 0 \\
        --no-norm-obs --no-norm-reward --no-norm-adv --no-recompute-adv --no-anneal-lr --no-anneal-gamma
"""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import gymnasium as gym
import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution

from common import WORKERS, Batch, Gaussian, Rollout, Run, annealed, command_line, flag, gae, kl, measure, prepare


@dataclass
class Args:
    """Train an agent by PPO with the clipped objective."""

    env: str = flag("Walker2d-v4", "a Gymnasium id, or module:Id-v0 for an env of your own")
    seed: int = flag(1, "decides every random draw of the run", "[0, 4294967295]")
    total_timesteps: int = flag(1_000_000, "env steps to train for, rounded up to whole iterations", "[1, inf)")

    # The data
    num_envs: int = flag(32, "N: envs that run side by side", "[1, 4096]")
    num_steps: int = flag(64, "T: steps in each env per iteration", "[1, inf)")
    gamma: float = flag(0.99, "gamma: the discount, at the start", "[0, 1]")
    anneal_gamma: bool = flag(True, "raise gamma over the run, until 1 - gamma is a quarter of what it was")
    gae_lambda: float = flag(0.92, "lambda: 0 trusts the critic, 1 trusts the rewards", "[0, 1]")
    norm_obs: bool = flag(True, "standardise observations by their running statistics")
    norm_reward: bool = flag(True, "divide rewards by the running size of the return")
    norm_adv: bool = flag(True, "standardise each batch's advantages")
    recompute_adv: bool = flag(True, "estimate the advantages again before each epoch")

    # The objective
    clip_coef: float = flag(0.2, "epsilon: the ratio is clipped to 1 +- epsilon", "(0, 1e30]")
    target_kl: float = flag(0.0, "skip the remaining epochs once the KL is over this; 0 never does")
    vf_coef: float = flag(0.5, "c1: the weight of the critic's error")
    ent_coef: float = flag(0.0, "c2: the weight of the entropy bonus")

    # The optimiser
    update_epochs: int = flag(8, "K: passes over each batch", "[1, inf)")
    num_minibatches: int = flag(4, "NT / M: minibatches in each pass", "[1, inf)")
    learning_rate: float = flag(6e-4, "Adam's step size for the policy")
    critic_learning_rate: float = flag(2e-3, "Adam's step size for the critic")
    anneal_lr: bool = flag(True, "lower both step sizes linearly to 0 over the run")
    max_grad_norm: float = flag(0.5, "scale longer gradients down to this norm; 0 never does")

    # The networks
    actor_size: int = flag(64, "units in each of the policy's two hidden layers", "[1, 8192]")
    critic_size: int = flag(64, "units in each of the critic's two hidden layers", "[1, 8192]")
    norm_critic: bool = flag(True, "the critic has layer norm and ReLU, and not tanh")
    shared_network: bool = flag(False, "the critic uses the policy's hidden layers, as in the post")
    init_log_std: float = flag(-0.7, "log sigma at the start, for actions in [-1, 1]", "[-10, 10]")

    # The run
    workers: int = flag(WORKERS, "processes that step envs, this one included; changes only the speed", "[1, 1024]")
    device: str = flag("cpu", "where the update runs, such as cuda")
    exp_name: str = flag(Path(__file__).stem, "a label for the run")
    run_dir: str = flag("", "where to write the run, if not in a new folder of runs/")
    resume: str = flag("", "a run directory to continue, with its own settings")
    keep_every: int = flag(0, "keep a checkpoint every so many iterations; 0 keeps only the latest")
    tensorboard: bool = flag(False, "also log for TensorBoard")


class Agent(nn.Module):
    """The policy π_θ(·|s), which is `agent(obs)`, and the critic V_θ(s)."""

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
        # The post shares the hidden layers. The paper's MuJoCo runs do not, and nor do we by default.
        if args.shared_network:
            self.critic = nn.Sequential(*list(self.actor)[:-1], linear(args.actor_size, 1, 0.1))
        else:
            self.critic = nn.Sequential(*hidden(args.critic_size, args.norm_critic), linear(args.critic_size, 1, 0.1))
        # Continuous actions are Gaussian, with a learned σ that is the same in all states.
        self.discrete = isinstance(action_space, gym.spaces.Discrete)
        if not self.discrete:
            self.log_std = nn.Parameter(torch.full([action_size], float(args.init_log_std)))

    def forward(self, obs: Tensor) -> Distribution:
        # Either way, log_prob, entropy and KL give one number per state, so the maths needs no branch.
        if self.discrete:
            return Categorical(logits=self.actor(obs))
        return Gaussian(self.actor(obs), self.log_std)

    def value(self, obs: Tensor) -> Tensor:
        return self.critic(obs).squeeze(-1)  # [B, 1] → [B]


def make_optimizer(agent: Agent, args: Args) -> torch.optim.Optimizer:
    # Not in the paper: the critic has a step size of its own. Layers that it shares count as the policy's.
    policy = [p for name, p in agent.named_parameters() if not name.startswith("critic")]
    critic = [p for name, p in agent.named_parameters() if name.startswith("critic")]
    # Not in the paper: eps is 1e-5, not 1e-8, so that a gradient of mere rounding error moves nothing.
    return torch.optim.Adam([{"params": policy}, {"params": critic}], eps=1e-5, fused=True)


@torch.no_grad()
def estimate_advantages(agent: Agent, batch: Batch, args: Args) -> Batch:
    """Step 2.4: the batch, with Â_t and the critic's targets filled in."""
    # Eqs. 11 and 12: Â_t = Σ_l (γλ)^l δ_{t+l}, with δ_t = r_t + γ·V(s_{t+1}) − V(s_t).
    values, next_values = batch.values(agent.value)
    advantages = gae(batch, values, next_values, args.gamma, args.gae_lambda)

    # The post's target sums T rewards, as if the world ended at step T. V + Â carries on with the critic.
    returns = values + advantages

    # Not in the paper: with mean 0 and deviation 1, the same settings suit every scale of reward.
    if args.norm_adv:
        std, mean = torch.std_mean(advantages, correction=0)
        advantages = (advantages - mean) / (std + 1e-8)
    return replace(batch, advantages=advantages, returns=returns)


def surrogate(pi: Distribution, batch: Batch, args: Args) -> Tensor:
    """Step 2.5.1: L^CLIP, where `pi` is π_θ at the batch's states."""
    # r_t(θ) = π_θ(a_t|s_t) / π_θi(a_t|s_t). The mean of r_t·Â_t (eq. 6) estimates how much better π_θ is.
    ratio = (pi.log_prob(batch.actions) - batch.log_probs).exp()

    # Eq. 7: L^CLIP = Ê[min(r_t·Â_t, clip(r_t, 1 − ε, 1 + ε)·Â_t)]. Past the clip, a move in the helpful
    # direction earns nothing more. The min leaves a move in the harmful direction at its full cost.
    clipped = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    return torch.min(ratio * batch.advantages, clipped * batch.advantages).mean()


def update(agent: Agent, optimizer: torch.optim.Optimizer, batch: Batch, args: Args, progress: float) -> dict:
    """Steps 2.4 to 2.6: from θ_i to θ_i+1. `progress` goes from 0 to 1 over the run."""
    # Not in the paper: its MuJoCo runs keep one step size. Smaller steps at the end let the policy settle.
    decay = 1 - progress if args.anneal_lr else 1
    optimizer.param_groups[0]["lr"] = decay * args.learning_rate
    optimizer.param_groups[1]["lr"] = decay * args.critic_learning_rate
    # Not in the paper: γ rises. A short horizon gets a robot moving, and a long one makes it mind a fall.
    if args.anneal_gamma:
        args = replace(args, gamma=annealed(args.gamma, progress))

    # The post takes one step on each batch. But at θ_i every ratio is 1 and the clip does nothing:
    # it exists so that the batch can be used for K epochs (the paper's algorithm 1).
    theta = list(agent.parameters())
    for epoch in range(args.update_epochs):
        # Step 2.4. Not in the paper: it is redone in each epoch, since the critic has improved meanwhile.
        if epoch == 0 or args.recompute_adv:
            batch = estimate_advantages(agent, batch, args)

        for minibatch in batch.minibatches(args.num_minibatches):
            # Step 2.5.1 (eq. 7).
            pi = agent(minibatch.obs)
            l_clip = surrogate(pi, minibatch, args)

            # Step 2.5.2: L^VF = Ê[(V_θ(s_t) − target_t)²]. The post has V at θ_i, which has no gradient.
            l_vf = nn.functional.mse_loss(agent.value(minibatch.obs), minibatch.returns)

            # Step 2.5.3: S = Ê[entropy of π_θ(·|s_t)]. The post's Ê[π·log 1/π] over actions that were
            # drawn from π weights by π twice.
            entropy = pi.entropy().mean() if args.ent_coef else 0

            # Step 2.5.4 (eq. 9).
            objective = l_clip - args.vf_coef * l_vf + args.ent_coef * entropy

            # Step 2.6. Adam descends, so it is given −L.
            optimizer.zero_grad()
            (-objective).backward()
            # Not in the paper: a cap on the gradient's norm, so that one wild minibatch does little harm.
            if args.max_grad_norm:
                nn.utils.clip_grad_norm_(theta, args.max_grad_norm, foreach=True)
            optimizer.step()

        # Not in the paper: clipping does not bound the KL, so stop early if asked to.
        if args.target_kl and kl(batch.old_agent(batch.obs), agent(batch.obs)).mean() > args.target_kl:
            break

    # For the log: where the update has ended up, on the whole batch.
    with torch.no_grad():
        pi = agent(batch.obs)
        ratio = (pi.log_prob(batch.actions) - batch.log_probs).exp()
        return measure(pi, agent.value(batch.obs), batch) | {
            "losses/policy_loss": -surrogate(pi, batch, args).item(),
            "losses/clipfrac": ((ratio - 1).abs() > args.clip_coef).float().mean().item(),
            "charts/learning_rate": decay * args.learning_rate,
        }


def train(args: Args) -> Path:
    """The outer loop. Returns the run's directory."""
    args = prepare(args)
    with Rollout(args) as rollout:
        # Step 1.
        agent = Agent(rollout.obs_size, rollout.action_space, args).to(args.device)
        optimizer = make_optimizer(agent, args)

        # Step 2.
        with Run(args, __file__, agent, optimizer, rollout) as run:
            while (progress := rollout.steps / args.total_timesteps) < 1:
                # Steps 2.1 to 2.3. The post has one actor, which stops at a terminal state. The paper has
                # N, and each takes exactly T steps, starting a new episode whenever one ends.
                batch = rollout.collect(agent, args.num_steps)

                # Steps 2.4 to 2.6.
                run.log(update(agent, optimizer, batch, args, progress))
    return run.dir


main = partial(command_line, train, Args)

if __name__ == "__main__":
    main()
