/-! Trees, the overlay layers that show them, and their merge. -/
namespace Shepherd

abbrev Path := List String

/-- The directories that a path lies in, from the root down. -/
def above (p : Path) : List Path := (List.range p.length).map p.take

theorem mem_above {p q : Path} : q ∈ above p ↔ q <+: p ∧ q.length < p.length := by
  simp only [above, List.mem_map, List.mem_range]
  constructor
  · rintro ⟨n, h, rfl⟩
    exact ⟨List.take_prefix _ _, by simp; omega⟩
  · exact fun ⟨h, less⟩ => ⟨q.length, less, (List.prefix_iff_eq_take.mp h).symm⟩

theorem above_trans {p q r : Path} (h : r ∈ above q) (g : q ∈ above p) : r ∈ above p := by
  rw [mem_above] at *
  exact ⟨h.1.trans g.1, by omega⟩

/-- A function of paths that has a value only at `keys`. -/
abbrev Map (α : Type) := List (Path × α)

def Map.at {α} : Map α → Path → Option α
  | [], _ => none
  | (q, value) :: rest, p => if p = q then some value else Map.at rest p

def Map.keys {α} (m : Map α) : List Path := m.map (·.1)

def table {α} (keys : List Path) (f : Path → Option α) : Map α :=
  keys.eraseDups.filterMap fun p => (f p).map (p, ·)

theorem at_table {α} (keys : List Path) (f : Path → Option α) (p : Path) :
    (table keys f).at p = if p ∈ keys then f p else none := by
  have (ks : List Path) : Map.at (ks.filterMap fun p => (f p).map (p, ·)) p = if p ∈ ks then f p else none := by
    induction ks with
    | nil => rfl
    | cons k ks ih => by_cases same : p = k <;> cases h : f k <;> simp_all [Map.at]
  simp [table, this]

inductive Node | file (content : String) | dir
  deriving DecidableEq

/-- What a commit records (`trace/tree.py`). Whatever exists lies in directories. -/
structure Tree where
  nodes : Map Node
  rooted : ∀ p q, nodes.at p ≠ none → q ∈ above p → nodes.at q = some .dir

def Tree.at (t : Tree) (p : Path) : Option Node := t.nodes.at p

/-- Two trees hold the same at every path. -/
def Same (a b : Tree) : Prop := ∀ p, a.at p = b.at p

/-- What a walk from the root finds (`store/files/scan.py`). -/
def scan (m : Map Node) : Tree where
  nodes := table m.keys fun p => if ∀ q ∈ above p, m.at q = some .dir then m.at p else none
  rooted p q there inside := by
    have key (m : Map Node) : m.at q ≠ none → q ∈ m.keys := by
      induction m with
      | nil => simp [Map.at]
      | cons e m ih => by_cases h : q = e.1 <;> simp_all [Map.at, Map.keys]
    have all : ∀ q ∈ above p, m.at q = some .dir := Classical.byContradiction fun no => by
      rw [at_table, if_neg no] at there; simp at there
    rw [at_table, if_pos (key m (by simp [all q inside])), if_pos fun r h => all r (above_trans h inside)]
    exact all q inside

def Tree.empty : Tree := scan []

/-! ### Commands -/

inductive Edit | write (p : Path) (content : String) | mkdir (p : Path) | remove (p : Path) | move (p q : Path)
  deriving DecidableEq

def isFile : Option Node → Bool
  | some (.file _) => true
  | _ => false

def Tree.put (t : Tree) (p : Path) (node : Node) : Tree :=
  if (above p).any (isFile ∘ t.at) then t else scan ((p, node) :: (above p).map (·, .dir) ++ t.nodes)

/-- `echo >` and `mkdir -p`, `rm -rf`, and `mv` to a new name. One that fails changes nothing. -/
def Tree.edit (t : Tree) : Edit → Tree
  | .write p content => if t.at p = some .dir then t else t.put p (.file content)
  | .mkdir p => if t.at p = none then t.put p .dir else t
  | .remove p => scan (t.nodes.filter (·.1 != p))
  | .move p q =>
    if t.at q != none || t.at q.dropLast != some .dir || p.isPrefixOf q then t
    else scan (t.nodes.map fun (r, node) => (if p.isPrefixOf r then q ++ r.drop p.length else r, node))

/-! ### Layers -/

inductive Entry | node (node : Node) | opaqueDir | whiteout
  deriving DecidableEq

/-- Whether an entry keeps what lower layers have inside its path out of sight. -/
def hides : Option Entry → Bool
  | none | some (.node .dir) => false
  | _ => true

def lookThrough (layer : Map Entry) (lower : Map Node) (p : Path) : Option Node :=
  match layer.at p with
  | some (.node node) => some node
  | some .opaqueDir => some .dir
  | some .whiteout => none
  | none => if ∃ q ∈ above p, hides (layer.at q) then none else lower.at p

/-- What the kernel is assumed to show for one layer over others. -/
def overlay (layer : Map Entry) (lower : Map Node) : Map Node :=
  table (layer.keys ++ lower.keys) (lookThrough layer lower)

def layerEntry (old new : Tree) (p : Path) : Option Entry :=
  if old.at p = new.at p then none else
  match new.at p with
  | some node => some (.node node)
  | none => if ∃ q ∈ above p, old.at q ≠ new.at q ∧ new.at q ≠ some .dir then none else some .whiteout

/-- The layer that turns `old` into `new` (`checkout.write_layer`). What is removed gets one whiteout, at its top. -/
def writeLayer (old new : Tree) : Map Entry := table (old.nodes.keys ++ new.nodes.keys) (layerEntry old new)

/-- As in `sandbox/cache/layers.py`, `tree` is what the stack is said to give up to here. -/
structure Layer where
  entries : Map Entry
  tree : Tree
  weight : Nat

/-- From the top down. -/
abbrev Stack := List Layer

def mount : Stack → Map Node
  | [] => []
  | layer :: lower => overlay layer.entries (mount lower)

def top : Stack → Tree
  | [] => .empty
  | layer :: _ => layer.tree

/-- Every layer's `tree` is what a mount up to that layer shows. -/
def Sound : Stack → Prop
  | [] => True
  | layer :: lower => (∀ p, (mount (layer :: lower)).at p = layer.tree.at p) ∧ Sound lower

def build (base : Stack) (tree : Tree) : Stack :=
  let entries := writeLayer (top base) tree
  ⟨entries, tree, entries.length⟩ :: base

/-- Layers are merged from the top while the next is of like weight (`Layers._push`). -/
def mergeCount (stack : Stack) : Nat :=
  let weights := stack.map (·.weight)
  ((List.range stack.length).find? fun n => n ≥ 2 && weights[n]! > 2 * (weights.take n).sum).getD stack.length

/-- The new layer is made from the trees that the layers are said to give, not from the layers. -/
def compact (stack : Stack) : Stack := build (stack.drop (mergeCount stack)) (top stack)

def maxLayers := 3

/-- Bring a sandbox to `tree`. -/
def push (base : Stack) (tree : Tree) : Stack :=
  if base.length < maxLayers then build base tree else compact (build base tree)

/-! ### Merging (`store/files/merge.py`), with a file's content taken as a whole -/

def pick (base ours theirs : Tree) (p : Path) : Option Node :=
  if base.at p = ours.at p then theirs.at p else ours.at p

/-- Both sides changed a path differently, or one made a file of a directory that the other changed something in. -/
def Clash (base ours theirs : Tree) (p : Path) : Prop :=
  (base.at p ≠ ours.at p ∧ base.at p ≠ theirs.at p ∧ ours.at p ≠ theirs.at p) ∨
  ∃ q ∈ above p,
    (base.at p ≠ ours.at p ∧ ours.at q = some .dir ∧ isFile (theirs.at q) ∧ base.at q ≠ theirs.at q) ∨
    (base.at p ≠ theirs.at p ∧ theirs.at q = some .dir ∧ isFile (ours.at q) ∧ base.at q ≠ ours.at q)

instance (base ours theirs : Tree) (p : Path) : Decidable (Clash base ours theirs p) := by
  unfold Clash; infer_instance

/-- `none` is a conflict. A directory that one side removed stays if the other put something in it. -/
def merge (base ours theirs : Tree) : Option Tree :=
  let keys := base.nodes.keys ++ ours.nodes.keys ++ theirs.nodes.keys
  if ∃ p ∈ keys, Clash base ours theirs p then none else
  some <| scan <| table keys fun p =>
    if ∃ q ∈ keys, p ∈ above q ∧ pick base ours theirs q ≠ none then some .dir else pick base ours theirs p

end Shepherd
