import Shepherd.Model.Beside
import Shepherd.Proofs.Examples
import Shepherd.Proofs.Grants
import Shepherd.Proofs.Runs
/-! The promises. `docs/proofs.md` says what each means for the real runtime. -/
namespace Shepherd

variable {w : World} {run : Run} {i : Nat}

/-- No operation drops or alters a commit, and every step of every run is among them. -/
theorem history_only_grows (reachable : Reachable w) (ops : List Op) :
    w.store <+: (w.after ops).store ∧
    ∀ run ∈ w.runs, ∀ step < run.head.length, run.trace step ∈ (w.after ops).store := by
  have grows (w : World) : w.store <+: (w.after ops).store := by
    induction ops generalizing w with
    | nil => exact List.prefix_rfl
    | cons op ops ih =>
      refine List.IsPrefix.trans ?_ (ih (w.apply op))
      cases op <;> simp only [World.apply] <;> (repeat' split) <;> simp
  obtain ⟨_, good⟩ := reachable.good
  exact ⟨grows w, fun run h step _ => (grows w).subset (good.closed _ (good.runs _ h).stored _ (by omega))⟩

/-- A fork has its parent's steps up to that one, its handlers, and in its mount the files of that step. -/
theorem fork_equals_parent_at_that_step (reachable : Reachable w) (parent : w.runs[i]? = some run) {step : Nat}
    (taken : step < run.head.length) :
    ∃ fork, (w.apply (.fork i step)).runs = w.runs ++ [fork] ∧ fork.head = run.trace step ∧
      fork.handlers = run.handlers ∧ ∀ p, fork.sees p = (treeOf (run.trace step)).at p := by
  obtain ⟨_, good⟩ := reachable.good
  have healthy := good.at parent
  exact ⟨run.restore (run.trace step), by simp [World.apply, parent, taken], rfl, rfl,
    (healthy.restore (good.closed _ healthy.stored _ (by omega))).sees⟩

/-- The run that an operation changes. A fork changes none. -/
def Op.target : Op → Option Nat
  | .act run _ | .revert run _ => some run
  | .fork _ _ => none

/-- Whatever is done to other runs, even merging this one in or forking it, it keeps its steps and its layers. -/
theorem step_changes_no_other_branch (ours : w.runs[i]? = some run) (ops : List Op)
    (elsewhere : ∀ op ∈ ops, op.target ≠ some i) : (w.after ops).runs[i]? = some run := by
  induction ops generalizing w with
  | nil => exact ours
  | cons op ops ih =>
    refine ih (w := w.apply op) ?_ fun op h => elsewhere op (List.mem_cons_of_mem _ h)
    have other := elsewhere op List.mem_cons_self
    clear ih elsewhere
    cases op <;> simp only [World.apply, Op.target] at * <;> (repeat' split) <;> grind

/-- A revert shows the files of its target. The old head is still stored, and going back shows all that was there. -/
theorem revert_restores_and_can_be_reverted (reachable : Reachable w) (ours : w.runs[i]? = some run) {id : Nat}
    {target : Commit} (stored : w.store[id]? = some target) :
    (∃ back, (w.apply (.revert i id)).runs[i]? = some back ∧ back.head = target ∧ ∀ p, back.sees p = (treeOf target).at p) ∧
    ∃ old again, (w.after [.revert i id, .revert i old]).runs[i]? = some again ∧ again.head = run.head ∧
      ∀ p, again.sees p = run.sees p := by
  obtain ⟨_, good⟩ := reachable.good
  have healthy := good.at ours
  have back := healthy.restore (List.mem_of_getElem? stored)
  obtain ⟨old, kept⟩ := List.getElem?_of_mem healthy.stored
  have less := (List.getElem?_eq_some_iff.mp ours).1
  have once : w.apply (.revert i id) = ⟨w.store, w.runs.set i (run.restore target)⟩ := by simp only [World.apply, ours, stored]
  refine ⟨⟨run.restore target, by simp [once, less], rfl, back.sees⟩, old, (run.restore target).restore run.head, ?_, rfl,
    fun p => ((back.restore healthy.stored).sees p).trans (healthy.sees p).symm⟩
  simp only [World.after, List.foldl, once]
  simp [World.apply, less, kept]

/-- However it was forked, reverted, merged into or denied, and whatever the model replied, a run replays. -/
theorem replay_gives_the_trace (reachable : Reachable w) (ours : run ∈ w.runs) : replay run.task run.head = .ok run.head := by
  obtain ⟨_, good⟩ := reachable.good
  have healthy := good.runs _ ours
  exact healthy.task ▸ (good.made _ healthy.stored).replays

/-- Every prompt of an agent's run starts with the last one sent in any earlier part of its trace, such as the
part that a fork shares with its parent. -/
theorem fork_prompt_extends_shared_prefix (reachable : Reachable w) (ours : run ∈ w.runs) {opening : String}
    (isAgent : run.task = agent opening) {shared : Commit} (shares : shared <:+ run.head) {prompt : List Message}
    (next : run.task run.head = some (.ask prompt)) : (transcript opening shared).sent <+: prompt := by
  obtain ⟨task, good⟩ := reachable.good
  have healthy := good.runs _ ours
  have made := good.made _ healthy.stored
  obtain ⟨later, split⟩ := shares
  rw [← healthy.task, isAgent, ← split] at made
  rw [isAgent, ← split] at next
  exact made.sent_grows.trans (agent_asks next)

/-- Under any handlers, a denial leaves the recorded tree and the mount as they were, even if the write had been made. -/
theorem denied_effect_changes_nothing (reachable : Reachable w) (ours : run ∈ w.runs) {action : Action} {done : Done}
    (performed : run.perform w.store action = some done) (denied : done.outcome = .denied) (id : Nat) :
    treeOf (run.commit id done).head = treeOf run.head ∧ ∀ p, (run.commit id done).sees p = run.sees p := by
  obtain ⟨_, good⟩ := reachable.good
  have healthy := good.runs _ ours
  have lawful := perform_lawful performed
  refine ⟨(lawful.denied denied).trans healthy.atHead, fun p => ?_⟩
  simp only [Run.sees, Run.commit]
  rw [(lawful.sound healthy.sound).shows, healthy.sound.shows, lawful.denied denied]

/-- At any depth, and whatever each call asks for. -/
theorem nested_task_never_gains_authority (caller : Policy) (calls : List Policy) : Within (caller.nested calls) caller := by
  induction calls generalizing caller with
  | nil => exact .refl _
  | cons asked deeper ih => exact (ih _).trans (meet_within asked caller)

/-- The layers may hold any whiteouts and opaque directories. The result can be compacted again. -/
theorem compaction_keeps_the_tree {stack : Stack} (sound : Sound stack) :
    (∀ p, (mount (compact stack)).at p = (mount stack).at p) ∧ Sound (compact stack) :=
  ⟨fun p => (sound.compact.shows p).trans (sound.shows p).symm, sound.compact⟩

/-- Neither order conflicts, both give the same tree, and it has every change of both sides. -/
theorem disjoint_merges_commute {base a b : Tree} (apart : Disjoint base a b) :
    ∃ ab ba, merge base a b = some ab ∧ merge base b a = some ba ∧ Same ab ba ∧
      ∀ p, (base.at p ≠ a.at p → ab.at p = a.at p) ∧ (base.at p ≠ b.at p → ab.at p = b.at p) := by
  obtain ⟨ab, first, left⟩ := merge_disjoint apart
  obtain ⟨ba, second, right⟩ := merge_disjoint apart.symm
  refine ⟨ab, ba, first, second, fun p => ?_, fun p => ?_⟩ <;> have := apart p p <;> simp only [left, right, pick] <;> grind

/-- A sync leaves the user's files alone, brings their edit, and keeps the run's work. An apply then keeps their edit. -/
theorem sync_keeps_both_sides {α : Type} [DecidableEq α] {p q : Place α} (synced : p.sync = some q) :
    q.user = p.user ∧ (p.user ≠ p.given → q.run = p.user) ∧ (p.run ≠ p.given → q.run = p.run) ∧
    ∃ r, q.apply = some r ∧ r.user = q.run := by
  obtain ⟨run, merged, rfl⟩ := Option.map_eq_some_iff.mp synced
  unfold threeWay at merged
  refine ⟨rfl, by grind, by grind, ⟨run, run, run⟩, ?_, rfl⟩
  by_cases same : run = p.user <;> simp [Place.apply, threeWay, same]

/-- An undo keeps an edit of the user's, takes out what was applied, and writes nothing where nothing was. -/
theorem undo_keeps_the_users_edits {α : Type} [DecidableEq α] {p q : Place α} {target : α}
    (undone : p.undo target = some q) :
    q.run = target ∧ (p.user ≠ p.given → q.user = p.user) ∧ (p.given = p.run → p.user = p.given → q.user = target) ∧
    (p.given ≠ p.run → q.user = p.user) := by
  obtain ⟨user, merged, rfl⟩ := Option.map_eq_some_iff.mp undone
  unfold threeWay at merged
  refine ⟨rfl, ?_, ?_, ?_⟩ <;> grind

end Shepherd
