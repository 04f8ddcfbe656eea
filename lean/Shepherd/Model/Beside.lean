/-! One place in the files, such as a file or a stretch of its lines, as the user and a run share it.
Each verb gives `none` for a conflict. -/
namespace Shepherd

variable {α : Type} [DecidableEq α]

def threeWay (base ours theirs : α) : Option α :=
  if theirs = base ∨ theirs = ours then some ours else if ours = base then some theirs else none

/-- `given` is what both last had in common. The user has an edit of their own if `user` differs from it. -/
structure Place (α : Type) where
  user : α
  given : α
  run : α

def Place.apply (p : Place α) : Option (Place α) :=
  (threeWay p.given p.user p.run).map fun user => ⟨user, p.run, p.run⟩

def Place.sync (p : Place α) : Option (Place α) :=
  (threeWay p.given p.run p.user).map fun run => ⟨p.user, p.user, run⟩

/-- Back to `target`. The user loses only what they were given of the difference. -/
def Place.undo (p : Place α) (target : α) : Option (Place α) :=
  let given := (threeWay p.run p.given target).getD p.given
  (threeWay p.given p.user given).map fun user => ⟨user, given, target⟩

end Shepherd
