import Shepherd.Model.Files
/-! Commits, handlers, agents and runs. -/
namespace Shepherd

/-- A command makes some edits, and then lists every file. -/
abbrev Command := List Edit

inductive Outcome | saw (files : Map Node) | reply (calls : List Command) | done | denied
  deriving DecidableEq

inductive Message | user (text : String) | assistant (calls : List Command) | tool (outcome : Outcome) | notRun
  deriving DecidableEq

inductive Effect | start | shell (command : Command) | ask (prompt : List Message) | say (text : String) | merge
  deriving DecidableEq

/-- `asked` is the effect before any handler had it. `merged` names the commits that a merge took in. -/
structure Step where
  id : Nat
  asked : Effect
  outcome : Outcome
  tree : Tree
  byHand : Bool := true
  merged : List Nat := []

/-- A commit stands for all that led to it, as its hash does. The newest step is first. -/
abbrev Commit := List Step

def treeOf : Commit → Tree
  | [] => .empty
  | step :: _ => step.tree

/-! ### Handlers (`runtime/tasks/handlers.py`) -/

/-- `before` passes a command on, or another, or denies it. `allows` judges the files before and after it. -/
structure Handler where
  before : Command → Option Command
  allows : Tree → Tree → Bool

/-- The innermost handler is first. A write really reaches the sandbox, and a veto has to take it back. -/
def dispatch (sandbox : Stack) : List Handler → Command → Stack × Outcome
  | [], command =>
    let after := push sandbox (command.foldl Tree.edit (scan (mount sandbox)))
    (after, .saw (mount after))
  | handler :: outer, command =>
    match handler.before command with
    | none => (sandbox, .denied)
    | some chosen =>
      let staged := dispatch sandbox outer chosen
      if handler.allows (top sandbox) (top staged.1) then staged else (push staged.1 (top sandbox), .denied)

/-! ### Tasks (`runtime/agent/` and `runtime/replay/`) -/

/-- A deterministic task: the steps so far decide its next effect, or that it has ended. -/
abbrev Task := Commit → Option Effect

structure Transcript where
  sent : List Message
  reply : Option (List Command) := none
  answers : List Message := []
  notes : List Message := []

def transcript (opening : String) : Commit → Transcript
  | [] => { sent := [.user opening] }
  | step :: earlier =>
    let t := transcript opening earlier
    match step.asked, step.outcome with
    | .ask prompt, .reply calls => { sent := prompt, reply := calls }
    | .shell _, outcome => if step.byHand then t else { t with answers := t.answers ++ [.tool outcome] }
    | .say text, _ => { t with notes := t.notes ++ [.user text] }
    | _, _ => t

def Transcript.pending (t : Transcript) : List Command := (t.reply.getD []).drop t.answers.length

def Transcript.prompt (t : Transcript) : List Message :=
  t.sent ++ (t.reply.toList.map .assistant ++ t.answers ++ t.pending.map (fun _ => .notRun) ++ t.notes)

/-- The agent loop. A note cancels the calls that are pending, and a reply with no call ends the task. -/
def agent (opening : String) : Task := fun head =>
  let t := transcript opening head
  match t.notes, t.pending with
  | [], command :: _ => some (.shell command)
  | [], [] => if t.reply = some [] then none else some (.ask t.prompt)
  | _, _ => some (.ask t.prompt)

/-- Run a task against a record, with no sandbox, model or handler. An error is the step at which it diverged. -/
def replay (task : Task) : Commit → Except Nat Commit
  | [] => .ok []
  | step :: earlier =>
    match replay task earlier with
    | .error n => .error n
    | .ok done => if step.byHand ∨ task done = some step.asked then .ok (step :: done) else .error done.length

/-! ### Runs (`runtime/step/recorder.py` and `runtime/engine/driver.py`) -/

structure Run where
  head : Commit
  sandbox : Stack
  handlers : List Handler
  task : Task

/-- What a command sees. It comes from the layers, not from the head. -/
def Run.sees (run : Run) (p : Path) : Option Node := (mount run.sandbox).at p

/-- Three steps by hand, and the task's next effect. If that is a model call, the model may `reply` anything. -/
inductive Action | shell (command : Command) | say (text : String) | merge (other : Commit) | turn (reply : List Command)

def behind (head : Commit) : List Nat := head.flatMap fun step => step.id :: step.merged

/-- The newest commit that both have behind them. -/
def mergeBase (store : List Commit) (ours theirs : Commit) : Tree :=
  treeOf (store.getD (((behind ours).filter (behind theirs).contains).foldl max 0) [])

/-- An effect that has been done, and awaits its commit. -/
structure Done where
  sandbox : Stack
  asked : Effect
  outcome : Outcome := .done
  byHand : Bool := true
  merged : List Nat := []

def Run.shell (run : Run) (command : Command) (byHand : Bool) : Done :=
  let result := dispatch run.sandbox run.handlers command
  { sandbox := result.1, asked := .shell command, outcome := result.2, byHand }

/-- A merge that conflicts, and a task that has ended, make no step. -/
def Run.perform (run : Run) (store : List Commit) : Action → Option Done
  | .shell command => some (run.shell command true)
  | .say text => some { sandbox := run.sandbox, asked := .say text }
  | .merge other =>
    (merge (mergeBase store run.head other) (top run.sandbox) (treeOf other)).map fun tree =>
      { sandbox := push run.sandbox tree, asked := .merge, merged := behind other }
  | .turn reply =>
    match run.task run.head with
    | some (.shell command) => some (run.shell command false)
    | some (.ask prompt) => some { sandbox := run.sandbox, asked := .ask prompt, outcome := .reply reply, byHand := false }
    | _ => none

def Run.commit (run : Run) (id : Nat) (done : Done) : Run :=
  { run with sandbox := done.sandbox,
             head := ⟨id, done.asked, done.outcome, top done.sandbox, done.byHand, done.merged⟩ :: run.head }

/-- Move the head, and bring the sandbox to its files by one more layer. -/
def Run.restore (run : Run) (head : Commit) : Run := { run with head, sandbox := push run.sandbox (treeOf head) }

/-- `run.trace[step]`. -/
def Run.trace (run : Run) (step : Nat) : Commit := run.head.drop (run.head.length - (step + 1))

/-- A commit's id is its place in `store`, and a run's is its place in `runs`. -/
structure World where
  store : List Commit
  runs : List Run

inductive Op | act (run : Nat) (action : Action) | fork (run step : Nat) | revert (run commit : Nat)

def World.start (files : Tree) (handlers : List Handler) (task : Task) : World :=
  let head : Commit := [{ id := 0, asked := .start, outcome := .done, tree := files }]
  ⟨[head], [⟨head, push [] files, handlers, task⟩]⟩

/-- An operation on a run, step or commit that does not exist changes nothing. -/
def World.apply (w : World) : Op → World
  | .act i action =>
    match w.runs[i]? with
    | none => w
    | some run =>
      match run.perform w.store action with
      | none => w
      | some done =>
        let after := run.commit w.store.length done
        ⟨w.store ++ [after.head], w.runs.set i after⟩
  | .fork i step =>
    match w.runs[i]? with
    | none => w
    | some run => if step < run.head.length then ⟨w.store, w.runs ++ [run.restore (run.trace step)]⟩ else w
  | .revert i commit =>
    match w.runs[i]?, w.store[commit]? with
    | some run, some head => ⟨w.store, w.runs.set i (run.restore head)⟩
    | _, _ => w

def World.after (w : World) (ops : List Op) : World := ops.foldl World.apply w

/-- The worlds that can come about, from any files, handlers and task. -/
def Reachable (w : World) : Prop := ∃ files handlers task ops, w = (World.start files handlers task).after ops

end Shepherd
